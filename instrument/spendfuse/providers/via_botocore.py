"""Watches model requests that go through botocore, to Bedrock."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from spendfuse import faults
from spendfuse.providers.bedrock import InvokeReply
from spendfuse.providers.body import Body
from spendfuse.providers.exchange import Attempt, sending, watching
from spendfuse.providers.routes import reply_format

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# On a reply's stream, until it is read: its attempt.
_TAP = "_spendfuse_tap"


def get_response(wrapped: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> Any:
    exchange = watching()
    kind = exchange and args and reply_format(args[0].method, urlsplit(args[0].url).path)
    if not exchange or not kind:
        return wrapped(*args, **kwargs)
    attempt = exchange.begin(Body(kind()))
    token = sending.set(attempt)
    try:
        answer, failure = wrapped(*args, **kwargs)
    except BaseException as error:
        attempt.failed(error)
        raise
    finally:
        sending.reset(token)
    if failure is not None:
        attempt.failed(failure)
        return answer, failure
    try:
        _follow(attempt, *answer)
    except Exception:
        faults.report("following a response")
    return answer, failure


def _follow(attempt: Attempt, response: Any, parsed: dict[str, Any]) -> None:
    attempt.answered(response.status_code)
    if attempt.over:
        return
    reply = attempt.body.reply
    if isinstance(reply, InvokeReply):
        reply.take_headers(response.headers)
    if (stream := parsed.get("stream", parsed.get("body"))) is None:
        attempt.over = True
        reply.take(parsed)
        return
    raw = response.raw
    attempt.close = raw.close
    attempt.is_released = lambda: getattr(raw, "connection", None) is None
    setattr(stream, _TAP, attempt)


def getresponse(wrapped: Callable[..., Any], connection: Any, args: Args, kwargs: Kwargs) -> Any:
    """Note the socket now, so that a request can be broken off before any answer has come."""
    if attempt := sending.get():
        attempt.connected(connection.sock)
    return wrapped(*args, **kwargs)


def read(wrapped: Callable[..., Any], stream: Any, args: Args, kwargs: Kwargs) -> Any:
    """InvokeModel's body, which LangChain reads in one go."""
    if (attempt := vars(stream).pop(_TAP, None)) is None:
        return wrapped(*args, **kwargs)
    return b"".join(attempt.watch(wrapped(*args, **kwargs) for _ in range(1)))


def iter_events(wrapped: Callable[..., Any], stream: Any, args: Args, kwargs: Kwargs) -> Any:
    events = wrapped(*args, **kwargs)
    attempt = vars(stream).pop(_TAP, None)
    return events if attempt is None else _watch_events(events, attempt)


def _watch_events(events: Iterator[dict[str, Any]], attempt: Attempt) -> Iterator[dict[str, Any]]:
    body = attempt.body
    try:
        for event in events:
            if "chunk" in event:
                body.feed(b"data:%b\n" % event["chunk"].get("bytes", b"").replace(b"\n", b" "))
            elif "metadata" in event or "messageStop" in event:
                body.reply.take(event)
            yield event
    except Exception as error:
        attempt.failed(error)
        raise
    attempt.ended()
