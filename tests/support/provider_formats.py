"""The wire formats that the loopback provider speaks."""

import json
import uuid

from tests.support.provider_bill import MEDIA_TOKENS, Request, count_tokens

_UNBILLED_KEYS = {"role", "type", "id", "tool_call_id", "tool_use_id", "cache_control"}
_MEDIA_KEYS = {"image_url", "input_audio", "file", "source", "inlineData", "fileData"}
_PROMPT_KEYS = ("messages", "system", "contents", "systemInstruction", "prompt", "input", "tools")


def read_request(path, body):
    """The request, and the format to answer it in."""
    route = path.partition("?")[0]
    if "enerateContent" in route:
        model, _, method = route.rpartition("/")[2].partition(":")
        config = body.get("generationConfig", {})
        api, stream = "google", method.startswith("stream")
        limit, choices = config.get("maxOutputTokens"), config.get("candidateCount")
    else:
        api = next(api for end, api in _APIS.items() if route.endswith(end))
        model, stream = body["model"], bool(body.get("stream"))
        limit, choices = body.get("max_completion_tokens") or body.get("max_tokens"), body.get("n")
    if api == "completions" and isinstance(body["prompt"], list):
        choices = (choices or 1) * len(body["prompt"])
    tokens = sum(_prompt_tokens(body.get(key)) for key in _PROMPT_KEYS)
    request = Request(api, model, body, stream, limit, choices or 1, tokens)
    return request, _FORMATS[api](request)


def _prompt_tokens(value):
    if isinstance(value, str):
        return count_tokens(value)
    if isinstance(value, list):
        return sum(map(_prompt_tokens, value))
    if isinstance(value, dict):
        return sum(
            MEDIA_TOKENS if key in _MEDIA_KEYS else _prompt_tokens(item)
            for key, item in value.items()
            if key not in _UNBILLED_KEYS
        )
    return int(value is not None)


def _event(data, name=None):
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


class Format:
    """`whole` is a plain reply; a stream is `opening`, then `chunk`s, then `closing`."""

    default_tokens = 1_500
    keep_alive = ": keep-alive\n\n"

    def __init__(self, request):
        self.request = request
        self.response_id = uuid.uuid4().hex

    def opening(self):
        return ""

    def call_id(self, index):
        return f"call_{self.request.number}_{index}"


class OpenAIChat(Format):
    kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def error(self, status, message):
        kind = "invalid_request_error" if status == 400 else "server_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}

    def limit_error(self, most):
        return (
            f"max_tokens is too large: {self.request.output_limit}. This model supports at most "
            f"{most} completion tokens, whereas you provided {self.request.output_limit}."
        )

    def whole(self, text, tool_calls, sends_usage):
        choice = self._whole_choice(text, tool_calls)
        body = self._body(self.kind, choice | {"finish_reason": self._finish(tool_calls)})
        return body | ({"usage": self._usage()} if sends_usage else {})

    def opening(self):
        return self._delta({"role": "assistant", "content": ""})

    def chunk(self, text):
        return self._delta({"content": text})

    def closing(self, tool_calls, sends_usage):
        events = ""
        for index, call in enumerate(self._tool_calls(tool_calls)):
            events += self._delta({"tool_calls": [call | {"index": index}]})
        events += self._delta({}, self._finish(tool_calls))
        if sends_usage and (self.request.body.get("stream_options") or {}).get("include_usage"):
            usage = {"choices": [], "usage": self._usage()}
            events += _event(self._body(self.chunk_kind, {}) | usage)
        return events + "data: [DONE]\n\n"

    def _whole_choice(self, text, tool_calls):
        message = {"role": "assistant", "content": text or None}
        if tool_calls:
            message["tool_calls"] = self._tool_calls(tool_calls)
        return {"message": message}

    def _delta(self, delta, finish=None):
        return _event(self._body(self.chunk_kind, {"delta": delta, "finish_reason": finish}))

    def _body(self, kind, choice):
        return {
            "id": f"chatcmpl-{self.response_id}",
            "object": kind,
            "created": 1_700_000_000,
            "model": self.request.model,
            "choices": [choice | {"index": index} for index in range(self.request.choices)],
        }

    def _tool_calls(self, tool_calls):
        return [
            {
                "id": self.call_id(index),
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for index, (name, arguments) in enumerate(tool_calls)
        ]

    def _finish(self, tool_calls):
        return "length" if self.request.hit_limit else "tool_calls" if tool_calls else "stop"

    def _usage(self):
        request = self.request
        return {
            "prompt_tokens": request.input_tokens,
            "completion_tokens": request.output_tokens,
            "total_tokens": request.input_tokens + request.output_tokens,
            "prompt_tokens_details": {"cached_tokens": request.cache_read_tokens},
        }


class OpenAICompletions(OpenAIChat):
    kind = chunk_kind = "text_completion"

    def opening(self):
        return ""

    def _whole_choice(self, text, tool_calls):
        return {"text": text, "logprobs": None}

    def _delta(self, delta, finish=None):
        choice = self._whole_choice(delta.get("content", ""), ()) | {"finish_reason": finish}
        return _event(self._body(self.chunk_kind, choice))


class OpenAIEmbeddings(OpenAIChat):
    default_tokens = 0

    def whole(self, text, tool_calls, sends_usage):
        texts, tokens = self.request.body["input"], self.request.input_tokens
        vectors = [
            {"object": "embedding", "index": index, "embedding": [1.0, float(len(text)), 0.5]}
            for index, text in enumerate([texts] if isinstance(texts, str) else texts)
        ]
        body = {"object": "list", "model": self.request.model, "data": vectors}
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return body | ({"usage": usage} if sends_usage else {})


class Anthropic(Format):
    default_tokens = 1_000
    keep_alive = _event({"type": "ping"}, "ping")

    def error(self, status, message):
        kind = {400: "invalid_request_error", 429: "rate_limit_error"}.get(status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def limit_error(self, most):
        return (
            f"max_tokens: {self.request.output_limit} > {most}, which is the maximum allowed "
            f"number of output tokens for {self.request.model}"
        )

    def whole(self, text, tool_calls, sends_usage):
        content = [{"type": "text", "text": text}] if text else []
        return self._message(content + self._tool_uses(tool_calls), self._stop(tool_calls))

    def opening(self):
        return self._named("message_start", message=self._message([], None)) + self._named(
            "content_block_start", index=0, content_block={"type": "text", "text": ""}
        )

    def chunk(self, text):
        delta = {"type": "text_delta", "text": text}
        return self._named("content_block_delta", index=0, delta=delta)

    def closing(self, tool_calls, sends_usage):
        events = self._named("content_block_stop", index=0)
        for index, use in enumerate(self._tool_uses(tool_calls), 1):
            delta = {"type": "input_json_delta", "partial_json": json.dumps(use["input"])}
            block = use | {"input": {}}
            events += self._named("content_block_start", index=index, content_block=block)
            events += self._named("content_block_delta", index=index, delta=delta)
            events += self._named("content_block_stop", index=index)
        delta = {"stop_reason": self._stop(tool_calls), "stop_sequence": None}
        events += self._named("message_delta", delta=delta, usage=self._usage())
        return events + self._named("message_stop")

    def _named(self, name, **fields):
        return _event({"type": name, **fields}, name)

    def _message(self, content, stop):
        return {
            "id": f"msg_{self.response_id}",
            "type": "message",
            "role": "assistant",
            "model": self.request.model,
            "content": content,
            "stop_reason": stop,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _tool_uses(self, tool_calls):
        return [
            {"type": "tool_use", "id": self.call_id(index), "name": name, "input": arguments}
            for index, (name, arguments) in enumerate(tool_calls)
        ]

    def _stop(self, tool_calls):
        return "max_tokens" if self.request.hit_limit else "tool_use" if tool_calls else "end_turn"

    def _usage(self):
        request = self.request
        return {
            "input_tokens": request.input_tokens - request.cache_read_tokens,
            "cache_read_input_tokens": request.cache_read_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": request.output_tokens,
        }


class Google(Format):
    default_tokens = 2_000
    keep_alive = "\n"  # Google's SDK takes a comment line for broken JSON

    def error(self, status, message):
        kind = {400: "INVALID_ARGUMENT", 429: "RESOURCE_EXHAUSTED"}.get(status, "INTERNAL")
        return {"error": {"code": status, "message": message, "status": kind}}

    def limit_error(self, most):
        return (
            "Unable to submit request because it has a maxOutputTokens value of "
            f"{self.request.output_limit} but the supported range is from 1 (inclusive) to "
            f"{most + 1} (exclusive). Update the value and try again."
        )

    def whole(self, text, tool_calls, sends_usage):
        calls = [{"functionCall": {"name": name, "args": args}} for name, args in tool_calls]
        parts = ([{"text": text}] if text or not calls else []) + calls
        finish = "MAX_TOKENS" if self.request.hit_limit else "STOP"
        body = self._body(parts, finishReason=finish)
        return body | ({"usageMetadata": self._usage()} if sends_usage else {})

    def chunk(self, text):
        return _event(self._body([{"text": text}]))

    def closing(self, tool_calls, sends_usage):
        return _event(self.whole("", tool_calls, sends_usage))

    def _body(self, parts, **fields):
        candidate = {"content": {"role": "model", "parts": parts}, **fields}
        return {
            "candidates": [candidate | {"index": index} for index in range(self.request.choices)],
            "modelVersion": self.request.model,
            "responseId": f"gemini-{self.response_id}",
        }

    def _usage(self):
        request = self.request
        return {
            "promptTokenCount": request.input_tokens,
            "cachedContentTokenCount": request.cache_read_tokens,
            "candidatesTokenCount": request.output_tokens,
            "totalTokenCount": request.input_tokens + request.output_tokens,
        }


_APIS = {
    "/chat/completions": "openai",
    "/completions": "completions",
    "/embeddings": "embeddings",
    "/messages": "anthropic",
}
_FORMATS = {
    "openai": OpenAIChat,
    "completions": OpenAICompletions,
    "embeddings": OpenAIEmbeddings,
    "anthropic": Anthropic,
    "google": Google,
}
