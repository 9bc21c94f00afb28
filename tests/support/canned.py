"""Every real client that we price, and a loopback server that says just what a test gives it."""

import base64
import gzip
import json
import select
import struct
import threading
import zlib
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from spendfuse.providers import hooks
from spendfuse.providers.exchange import Exchange, active
from tests.support.provider_clients import client_package

CLAUDE_ON_BEDROCK = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"


@dataclass
class Answer:
    pieces: list
    content_type: str = "application/json"
    status: int = 200
    headers: dict = field(default_factory=dict)
    # After the pieces, say nothing more until the client hangs up. With none, not even headers.
    stalls: bool = False

    def gzipped(self):
        headers = self.headers | {"Content-Encoding": "gzip"}
        return Answer([gzip.compress(b"".join(self.pieces))], self.content_type, headers=headers)

    def in_pieces_of(self, size):
        data = b"".join(self.pieces)
        return Answer([data[i : i + size] for i in range(0, len(data), size)], self.content_type)

    def stalling_after(self, pieces):
        return Answer(self.pieces[:pieces], self.content_type, stalls=True)


def whole(body, status=200, **headers):
    return Answer([json.dumps(body).encode()], status=status, headers=headers)


def events(*bodies, done=False):
    pieces = [
        (f"event: {body['type']}\n" if "type" in body else "") + f"data: {json.dumps(body)}\n\n"
        for body in bodies
    ] + ["data: [DONE]\n\n"] * done
    return Answer([piece.encode() for piece in pieces], "text/event-stream")


def aws_events(*named_bodies):
    def frame(name, body):
        headers = b""
        for key, value in ((b":event-type", name.encode()), (b":message-type", b"event")):
            headers += struct.pack(">B", len(key)) + key + struct.pack(">BH", 7, len(value)) + value
        payload = json.dumps(body).encode()
        data = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
        data += struct.pack(">I", zlib.crc32(data)) + headers + payload
        return data + struct.pack(">I", zlib.crc32(data))

    return Answer([frame(*named) for named in named_bodies], "application/vnd.amazon.eventstream")


def invoke_events(*bodies):
    encoded = (base64.b64encode(json.dumps(body).encode()).decode() for body in bodies)
    return aws_events(*(("chunk", {"bytes": text}) for text in encoded))


def tokens(prompt, completion, **more):
    total = prompt + completion
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total} | more


def chat(usage, model="gpt-4o", n=1, finish="stop", content="Hi", **more):
    message = {"role": "assistant", "content": content}
    choices = [{"index": i, "message": message, "finish_reason": finish} for i in range(n)]
    head = {"id": "c1", "object": "chat.completion", "created": 1, "system_fingerprint": None}
    return whole(head | {"model": model, "choices": choices, "usage": usage} | more)


def chunk(text=None, usage=None, finish=None, model="gpt-4o"):
    """With no text it has no choices."""
    choice = {"index": 0, "delta": {"role": "assistant", "content": text}, "finish_reason": finish}
    head = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": model}
    return (
        head | {"choices": [] if text is None else [choice]} | ({"usage": usage} if usage else {})
    )


def chat_stream(usage, model="gpt-4o", finish="stop", texts=("Hi", "!")):
    chunks = [chunk(text, model=model) for text in texts]
    return events(
        *chunks, chunk("", None, finish, model), chunk(None, usage, model=model), done=True
    )


def response_body(usage, model="gpt-5", output=(), **more):
    text = {"type": "output_text", "text": "Hi", "annotations": []}
    message = {"type": "message", "id": "m1", "role": "assistant", "content": [text]}
    head = {"id": "r1", "object": "response", "created_at": 1, "status": "completed"}
    return head | {"model": model, "output": [*output, message], "usage": usage} | more


def claude_body(usage, model="claude-sonnet-4-5", stop="end_turn"):
    head = {"id": "m1", "type": "message", "role": "assistant", "model": model, "usage": usage}
    return head | {"content": [{"type": "text", "text": "Hi"}], "stop_reason": stop}


def claude_events(opening_usage, closing_usage, model="claude-sonnet-4-5", stop="end_turn"):
    message = claude_body(opening_usage, model, None) | {"content": []}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hi"}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": closing_usage},
        {"type": "message_stop"},
    ]


def gemini_body(usage, model="gemini-2.5-flash", finish="STOP", **more):
    candidate = {"content": {"role": "model", "parts": [{"text": "Hi"}]}} | more
    candidate |= {"finishReason": finish} if finish else {}
    return {"candidates": [candidate], "modelVersion": model, "usageMetadata": usage}


def converse(input_tokens, output_tokens, stop="end_turn"):
    message = {"role": "assistant", "content": [{"text": "Hi"}]}
    facts = _converse_facts(input_tokens, output_tokens)
    return whole({"output": {"message": message}, "stopReason": stop} | facts)


def converse_stream(input_tokens, output_tokens, stop="end_turn", texts=("Hi",)):
    return aws_events(
        ("messageStart", {"role": "assistant"}),
        *(("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": t}}) for t in texts),
        ("messageStop", {"stopReason": stop}),
        ("metadata", _converse_facts(input_tokens, output_tokens)),
    )


def _converse_facts(input_tokens, output_tokens):
    usage = {"inputTokens": input_tokens, "outputTokens": output_tokens}
    usage["totalTokens"] = input_tokens + output_tokens
    return {"usage": usage, "metrics": {"latencyMs": 1}}


_KEYED = {"api_key": "test-key", "max_retries": 0}
_AWS = {"region_name": "us-east-1", "aws_access_key_id": "test", "aws_secret_access_key": "test"}
_AZURE = _KEYED | {"api_version": "2025-04-01-preview", "azure_deployment": "gpt-4o"}
_GEMINI = {"api_key": "test-key", "max_retries": 1, "model": "gemini-2.5-flash"}
_EMBEDDINGS = _KEYED | {"model": "text-embedding-3-small", "check_embedding_ctx_length": False}
_CLAUDE = _KEYED | {"model": "claude-sonnet-4-5"}
_ON_BEDROCK = _AWS | {"model": CLAUDE_ON_BEDROCK}

# By name: the package, the class, its URL argument, and its other arguments.
_CLIENTS = {
    "openai": ("openai", "ChatOpenAI", "base_url", _KEYED | {"model": "gpt-4o"}),
    "responses": (
        *("openai", "ChatOpenAI", "base_url"),
        _KEYED | {"model": "gpt-5", "use_responses_api": True},
    ),
    "completions": ("openai", "OpenAI", "base_url", _KEYED),
    "embeddings": ("openai", "OpenAIEmbeddings", "base_url", _EMBEDDINGS),
    "azure": ("openai", "AzureChatOpenAI", "azure_endpoint", _AZURE),
    "anthropic": ("anthropic", "ChatAnthropic", "base_url", _CLAUDE | {"max_tokens": 2000}),
    "gemini": ("google_genai", "ChatGoogleGenerativeAI", "base_url", _GEMINI),
    "gemini-llm": ("google_genai", "GoogleGenerativeAI", "base_url", _GEMINI),
    "converse": ("aws", "ChatBedrockConverse", "endpoint_url", _ON_BEDROCK),
    "invoke": ("aws", "ChatBedrock", "endpoint_url", _ON_BEDROCK),
    "titan": ("aws", "BedrockEmbeddings", "endpoint_url", _AWS),
    "groq": ("groq", "ChatGroq", "base_url", _KEYED | {"model": "llama-3.3-70b-versatile"}),
    "mistral": ("mistralai", "ChatMistralAI", "base_url", _KEYED | {"max_retries": 1}),
    "deepseek": ("deepseek", "ChatDeepSeek", "api_base", _KEYED | {"model": "deepseek-chat"}),
    "xai": ("xai", "ChatXAI", "xai_api_base", _KEYED | {"model": "grok-4.3"}),
    "openrouter": ("openrouter", "ChatOpenRouter", "base_url", _KEYED | {"model": "openai/gpt-4o"}),
}


def client(name, url, **options):
    package, class_name, url_argument, defaults = _CLIENTS[name]
    model_class = getattr(client_package(f"langchain_{package}"), class_name)
    return model_class(**{url_argument: url} | defaults | options)


class CannedServer:
    def __init__(self):
        self.answers = []  # in order, and the last for ever; each may be a function of the request
        self.paths, self.bodies = [], []
        self.stalled, self.hung_up = threading.Event(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.canned = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def client(self, name, *answers, **options):
        self.answers = list(answers)
        return client(name, self.url, **options)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            self.server.canned.hung_up.set()

    def do_POST(self):
        canned = self.server.canned
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        canned.paths.append(self.path)
        canned.bodies.append(body)
        answer = canned.answers.pop(0) if len(canned.answers) > 1 else canned.answers[0]
        answer = answer(body) if callable(answer) else answer
        if answer.pieces:
            self.send_response(answer.status)
            headers = {"Content-Type": answer.content_type, "Transfer-Encoding": "chunked"}
            for name, value in (headers | {"Retry-After-Ms": "1"} | answer.headers).items():
                self.send_header(name, value)
            self.end_headers()
        for piece in answer.pieces:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        if answer.stalls:
            canned.stalled.set()
            if select.select([self.connection], [], [], 60)[0]:
                canned.hung_up.set()
        elif answer.pieces:
            self.wfile.write(b"0\r\n\r\n")
            return
        self.close_connection = True

    def log_message(self, *_):
        pass


class Refused(BaseException):
    pass


class RecordingGate:
    def __init__(self, refuses=False):
        self.retries, self._refuses = [], refuses

    def retry(self, previous):
        self.retries.append(previous)
        if self._refuses:
            raise Refused

    async def aretry(self, previous):
        self.retry(previous)


@contextmanager
def watched(gate=None):
    """An exchange around whatever is called inside, as a guarded model call has."""
    hooks.install()
    exchange = Exchange(gate or RecordingGate())
    token = active.set(exchange)
    try:
        yield exchange
    finally:
        active.reset(token)


PLAIN_WAYS, STREAM_WAYS = ("invoke", "ainvoke"), ("stream", "astream")


async def call(model, way, **kwargs):
    """The reply, or the list of its chunks."""
    result = getattr(model, way)("Hello", **kwargs)
    if way == "astream":
        return [piece async for piece in result]
    return await result if way == "ainvoke" else list(result) if way == "stream" else result
