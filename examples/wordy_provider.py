"""Plays a model that always has more to say, on loopback, so that the recipes run without a key.

To spend real money instead, put `ChatOpenAI(model="gpt-4o")` in place of `chat_model()`.
"""

import json
import threading
import uuid
from http.server import ThreadingHTTPServer
from itertools import cycle, islice
from typing import Any

import scripted_provider
from langchain_openai import ChatOpenAI

SENTENCE = "This is a scripted reply, and each of its words is billed as a token."
REPLY_TOKENS = 300


def chat_model(**options: Any) -> ChatOpenAI:
    """OpenAI's real client, pointed at a server that runs until the program ends."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/v1"
    return ChatOpenAI(model="gpt-4o", base_url=url, api_key="not-needed", **options)


def reply_to(request: dict) -> tuple[list[dict], str]:
    """The reply's parts, a token each, and why it ended. If it may search, it always does."""
    if "tools" in request and request.get("tool_choice") != "none":
        query = f"lead {len(request['messages']) // 2}"
        return [scripted_provider.call("search", query=query)], "tool_calls"
    tokens = min(request.get("max_completion_tokens", REPLY_TOKENS), REPLY_TOKENS)
    parts = [{"content": f"{word} "} for word in islice(cycle(SENTENCE.split()), tokens)]
    return parts, "length" if tokens < REPLY_TOKENS else "stop"


class Handler(scripted_provider.Handler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        request = json.loads(body)
        parts, reason = reply_to(request)
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "model": request["model"]}
        usage = {"prompt_tokens": len(body) // 5, "completion_tokens": len(parts)}
        usage["total_tokens"] = sum(usage.values())

        if request.get("stream"):
            choices = [{"delta": {"role": "assistant", **part}} for part in parts]
            choices[-1]["finish_reason"] = reason
            events = [{"choices": [{"index": 0, **choice}]} for choice in choices]
            events.append({"choices": [], "usage": usage})
            text = "".join(f"data: {json.dumps(head | event)}\n\n" for event in events)
            self.answer("text/event-stream", f"{text}data: [DONE]\n\n")
        else:
            content = "".join(part.get("content", "") for part in parts)
            message = parts[0] | {"role": "assistant", "content": content}
            choice = {"index": 0, "message": message, "finish_reason": reason}
            completion = head | {"choices": [choice], "usage": usage}
            self.answer("application/json", json.dumps(completion))

    def answer(self, content_type: str, text: str) -> None:
        self.send_response(200)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())
