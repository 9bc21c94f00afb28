"""Asks an OpenAI-style server for a stream's usage, and keeps the answer from the program."""

from __future__ import annotations

import json
from typing import Any

from spendfuse.providers.formats import Json, objects, parse, part

_USAGE = b'prompt_tokens"'
_MOST_SERVERS = 1024

# Whether the server at a URL takes the question, once that has been seen.
_takes_question: dict[str, bool] = {}


def with_question(request: Any) -> Any | None:
    """A copy of an httpx request that also asks for usage; None if there is no need or no way."""
    headers = request.headers
    if "content-length" not in headers:
        return None
    head, tail = _split_at_stream(request.read())
    if tail.get("stream") is not True or part(tail, "stream_options").get("include_usage"):
        return None
    if (
        # OpenAI's SDK has this header. So has Groq's, whose server sends usage unasked.
        "x-stainless-lang" not in headers
        or "Groq" in headers.get("user-agent", "")
        or headers.get("authorization", "").startswith("AWS4-")  # the body is signed
        or _takes_question.get(_server(request)) is False
    ):
        return None
    tail["stream_options"] = part(tail, "stream_options") | {"include_usage": True}
    content = b"".join((head, json.dumps(tail).encode()[1:]))
    headers = headers.copy()
    headers["content-length"] = str(len(content))
    return type(request)(
        request.method, request.url, headers=headers, content=content, extensions=request.extensions
    )


def _split_at_stream(content: bytes) -> tuple[memoryview, Json]:
    """The bytes before the body's `stream`, and the fields from there on.

    The SDK writes the messages first, and `stream_options` later, so a long history is not read.
    """
    at = len(content)
    while (at := content.rfind(b'"stream":', 0, at)) > 0:
        # From a key of that name in a tool's schema, the rest is not one object.
        if isinstance(tail := parse(b"{" + content[at:]), dict):
            return memoryview(content)[:at], tail
    return memoryview(b""), {}


def may_object_to_question(request: Any, status: int) -> bool:
    """Servers word their objection as they please, so only asking again without it can tell."""
    return status in (400, 422) and not _takes_question.get(_server(request))


def remember(request: Any, *, takes_question: bool) -> None:
    if len(_takes_question) >= _MOST_SERVERS:
        _takes_question.clear()
    _takes_question[_server(request)] = takes_question


def _server(request: Any) -> str:
    return str(request.url)


class AnswerFilter:
    """Takes out of a stream the extra event that our question brought."""

    def __init__(self) -> None:
        self._partial_line: list[bytes] = []

    def __call__(self, chunk: bytes) -> bytes:
        # Holding back part of a line delays nothing: the client can't use it yet either.
        whole = chunk.rfind(b"\n") + 1
        if not whole:
            self._partial_line.append(chunk)
            return b""
        if self._partial_line or whole < len(chunk):
            rest = chunk[whole:]
            chunk = b"".join((*self._partial_line, chunk[:whole]))
            self._partial_line = [rest] if rest else []
        if _USAGE not in chunk:
            return chunk
        return b"".join(line for line in chunk.splitlines(keepends=True) if not _is_answer(line))

    def flush(self) -> bytes:
        return b"".join(self._partial_line)


def _is_answer(line: bytes) -> bool:
    if _USAGE not in line or not line.startswith(b"data:"):
        return False
    event = parse(line.removeprefix(b"data:"))
    if not isinstance(event, dict) or event.get("error"):
        return False
    # LiteLLM's proxy puts one empty choice in it.
    for choice in objects(event.get("choices")):
        if choice.get("finish_reason") or choice.get("delta") != {}:
            return False
    # A router sends its bill whether asked or not, so the program would have had that event.
    return "cost" not in part(event, "usage")
