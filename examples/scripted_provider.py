"""Plays OpenAI's chat API on loopback for the support bot, so that it runs without a key."""

import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def start() -> str:
    """Serve in the background until the program ends, and return the base URL."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"


def reply_to(request: dict) -> dict:
    """Name the topic when there are no tools. Else look it up, and pass on what was found."""
    question, last = request["messages"][1]["content"], request["messages"][-1]
    order = re.search(r"\d{4}", question)
    topic = "tracking" if order else "returns" if "return" in question else "shipping"
    if "tools" not in request:
        return {"content": topic}
    if last["role"] == "user" and order:
        return call("track_parcel", order=order[0])
    if last["role"] == "user":
        return call("read_policy", topic=topic)
    if order and (page := re.search(r"read page (\d+)", last["content"])):
        return call("track_parcel", order=order[0], page=int(page[1]))
    return {"content": last["content"]}


def call(tool: str, **arguments: object) -> dict:
    function = {"name": tool, "arguments": json.dumps(arguments)}
    call_id = f"call_{uuid.uuid4().hex[:12]}"
    return {"tool_calls": [{"id": call_id, "type": "function", "function": function}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        request = json.loads(body)
        message = {"role": "assistant", "content": None} | reply_to(request)
        finish_reason = "tool_calls" if "tool_calls" in message else "stop"
        tokens_in, tokens_out = len(body) // 4, len(json.dumps(message)) // 4
        completion = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": 0,
            "model": request["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
            "usage": {
                "prompt_tokens": tokens_in,
                "completion_tokens": tokens_out,
                "total_tokens": tokens_in + tokens_out,
            },
        }
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(completion).encode())

    def log_message(self, *_):
        """Keep the bot's output clean."""
