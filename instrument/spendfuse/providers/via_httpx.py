"""Watches model requests that go through httpx or httpx2."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from spendfuse import faults
from spendfuse.providers import stream_usage
from spendfuse.providers.bedrock import InvokeReply
from spendfuse.providers.body import Body
from spendfuse.providers.exchange import Attempt, Exchange, sending, watching
from spendfuse.providers.formats import ChatReply
from spendfuse.providers.routes import reply_format
from spendfuse.providers.stream_usage import AnswerFilter

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# On a response, until its body is read: the attempt, and whether we asked for usage.
_TAP = "_spendfuse_tap"


def send(wrapped: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> Any:
    exchange = watching()
    if exchange is None or not (plan := _plan(args, kwargs)):
        return wrapped(*args, **kwargs)
    request, asking, body = plan
    attempt = exchange.begin(body)
    token = sending.set(attempt)
    try:
        response = wrapped(asking or request)
        if asking and stream_usage.may_object_to_question(request, response.status_code):
            attempt.socket = None
            response.close()
            response, asking = wrapped(request), None
            if response.is_success:
                stream_usage.remember(request, takes_question=False)
    except BaseException as error:
        attempt.failed(error)
        raise
    finally:
        sending.reset(token)
    attempt.close = response.close
    _follow(exchange, attempt, request, response, asked=asking is not None)
    return response


async def asend(wrapped: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> Any:
    exchange = watching()
    if exchange is None or not (plan := _plan(args, kwargs)):
        return await wrapped(*args, **kwargs)
    request, asking, body = plan
    attempt = await exchange.abegin(body)
    token = sending.set(attempt)
    try:
        response = await wrapped(asking or request)
        if asking and stream_usage.may_object_to_question(request, response.status_code):
            attempt.socket = None
            await response.aclose()
            response, asking = await wrapped(request), None
            if response.is_success:
                stream_usage.remember(request, takes_question=False)
    except BaseException as error:
        attempt.failed(error)
        raise
    finally:
        sending.reset(token)
    attempt.aclose = response.aclose
    _follow(exchange, attempt, request, response, asked=asking is not None)
    return response


def _plan(args: Args, kwargs: Kwargs) -> tuple[Any, Any, Body] | None:
    """A model request, a copy that asks for usage if one is needed, and its reply's reader."""
    try:
        request = args[0] if args else kwargs["request"]
        kind = reply_format(request.method, request.url.path)
        if kind is None:
            return None
        asking = stream_usage.with_question(request) if kind is ChatReply else None
        return request, asking, Body(kind())
    except Exception:
        faults.report("looking at a request")
        return None


def _follow(
    exchange: Exchange, attempt: Attempt, request: Any, response: Any, *, asked: bool
) -> None:
    try:
        response.request = request
        status = response.status_code
        if status >= 300 and response.has_redirect_location:
            exchange.forget(attempt)
            return
        attempt.answered(status)
        if attempt.fate == "rejected":
            return
        if asked:
            stream_usage.remember(request, takes_question=True)
        if isinstance(attempt.body.reply, InvokeReply):
            attempt.body.reply.take_headers(response.headers)
        if response.is_closed:  # a mock or a recording, which has the body already
            attempt.body.feed(response.content)
            attempt.ended()
            return
        attempt.is_released = lambda: bool(response.is_closed)
        setattr(response, _TAP, (attempt, asked))
    except Exception:
        faults.report("following a response")


def handle_request(wrapped: Callable[..., Any], connection: Any, args: Args, kwargs: Kwargs) -> Any:
    """Note the socket now, so that a request can be broken off before any answer has come.

    Only on HTTP/1: an HTTP/2 connection carries other calls too.
    """
    if attempt := sending.get():
        with contextlib.suppress(AttributeError):
            attempt.connected(connection._network_stream.get_extra_info("socket"))
    return wrapped(*args, **kwargs)


def iter_bytes(wrapped: Callable[..., Any], response: Any, args: Args, kwargs: Kwargs) -> Any:
    """Every way to read a body passes through here, once it is decompressed."""
    chunks = wrapped(*args, **kwargs)
    if (tap := vars(response).pop(_TAP, None)) is None:
        return chunks
    attempt, asked = tap
    return _without_answer(attempt.watch(chunks)) if asked else attempt.watch(chunks)


def aiter_bytes(wrapped: Callable[..., Any], response: Any, args: Args, kwargs: Kwargs) -> Any:
    chunks = wrapped(*args, **kwargs)
    tap = vars(response).pop(_TAP, None)
    return chunks if tap is None else _awatch(chunks, *tap)


def _without_answer(chunks: Iterator[bytes]) -> Iterator[bytes]:
    keep = AnswerFilter()
    yield from filter(None, map(keep, chunks))
    if rest := keep.flush():
        yield rest


async def _awatch(
    chunks: AsyncGenerator[bytes], attempt: Attempt, asked: bool
) -> AsyncGenerator[bytes]:
    feed = attempt.body.feed
    keep = AnswerFilter() if asked else None
    try:
        async for chunk in chunks:
            feed(chunk)
            if kept := keep(chunk) if keep else chunk:
                yield kept
    except Exception as error:
        attempt.failed(error)
        raise
    finally:
        # When a loop shuts down it closes both generators at once, and the second close fails.
        with contextlib.suppress(RuntimeError):
            await chunks.aclose()
    attempt.ended()
    if keep and (rest := keep.flush()):
        yield rest
