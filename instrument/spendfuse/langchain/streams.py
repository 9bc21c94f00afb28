"""Passes a model's stream on, chunk by chunk, and cuts it when it must end.

The loops here run for every chunk, so they do nothing but count until `check_at` is reached.
"""

from __future__ import annotations

import asyncio
import functools
import sys
from collections.abc import AsyncIterator, Iterator
from itertools import chain, islice
from time import monotonic
from typing import Any

from spendfuse import faults
from spendfuse.guard.room import extend_hold
from spendfuse.langchain.calls import ModelCall
from spendfuse.langchain.interruption import Stopped
from spendfuse.langchain.patching import Function
from spendfuse.langchain.replies import StreamedReply

_END: Any = object()
# Stands for the size of a chunk with no text: reasoning, or a tool's arguments.
_SIZE_WITHOUT_TEXT = 32
# A subclass may announce itself in a chunk or two before it calls `super()`.
_CHUNKS_BEFORE_A_REQUEST = 2


def relay(call: ModelCall, original: Function, args: tuple[Any, ...]) -> Iterator[Any]:
    interruption, ticket, reply = call.interruption, call.ticket, _begin(call)
    call.admit()
    keep, keep_text, size, chunks = reply.generations.append, reply.texts.append, 0, None
    try:
        with _InFlight(call, reply):
            while True:
                try:
                    with call:
                        chunks = iter(original(call.model, *args, **call.kwargs))
                        first = list(islice(chunks, 1))
                    break
                except Exception as error:
                    if not call.drop_limit(error):
                        raise
            rest = _timed(chunks, reply) if call.exchange.requests else chunks
            for chunk in chain(first, _inside(call, chunks), rest):
                keep(chunk)
                keep_text(text := chunk.text)
                size += len(text) or _SIZE_WITHOUT_TEXT
                if size > interruption.check_at and _is_over(call, reply, size):
                    break
                ticket.paused_at = size
                yield chunk
                ticket.paused_at = 0
    finally:
        if close := getattr(chunks, "close", None):
            close()


def _inside(call: ModelCall, chunks: Iterator[Any]) -> Iterator[Any]:
    for _ in range(_chunks_inside(call)):
        with call:
            chunk = next(chunks, _END)
        if chunk is _END:
            return
        yield chunk


def _timed(chunks: Iterator[Any], reply: StreamedReply) -> Iterator[Any]:
    asked_at = monotonic()
    for chunk in chunks:
        reply.reading_seconds += monotonic() - asked_at
        yield chunk
        asked_at = monotonic()


async def arelay(call: ModelCall, original: Function, args: tuple[Any, ...]) -> AsyncIterator[Any]:
    interruption, ticket, reply = call.interruption, call.ticket, _begin(call)
    await call.aadmit()
    keep, keep_text, size, chunks = reply.generations.append, reply.texts.append, 0, None
    loop, current_task = interruption.loop, asyncio.current_task
    try:
        with _InFlight(call, reply):
            interruption.task = current_task(loop)
            while True:
                try:
                    with call:
                        chunks = aiter(original(call.model, *args, **call.kwargs))
                        chunk = await anext(chunks, _END)
                    break
                except Exception as error:
                    if not call.drop_limit(error):
                        raise
            is_remote, inside_for = bool(call.exchange.requests), _chunks_inside(call)
            next_chunk = chunks.__anext__
            while chunk is not _END:
                keep(chunk)
                keep_text(text := chunk.text)
                size += len(text) or _SIZE_WITHOUT_TEXT
                if size > interruption.check_at and _is_over(call, reply, size):
                    break
                ticket.paused_at, interruption.task = size, None
                yield chunk
                ticket.paused_at = 0
                # Shutting its socket wakes a model that reads one; any other must be cancelled.
                if is_remote:
                    asked_at = monotonic()
                elif interruption.stop is not None:
                    raise Stopped(interruption.stop)
                else:
                    interruption.task = current_task(loop)
                try:
                    if inside_for:
                        inside_for -= 1
                        with call:
                            chunk = await next_chunk()
                    else:
                        chunk = await next_chunk()
                except StopAsyncIteration:
                    break
                if is_remote:
                    reply.reading_seconds += monotonic() - asked_at
    finally:
        if aclose := getattr(chunks, "aclose", None):
            await aclose()


def _begin(call: ModelCall) -> StreamedReply:
    call.interruption.is_stream = True
    call.program.guard.watchdog.start()  # it settles streams that the garbage collector finds
    reply = StreamedReply()
    call.ticket.abandon = functools.partial(call.abandoned, reply)
    return reply


class _InFlight:
    """Around an admitted stream: ends its call, however the stream ends."""

    def __init__(self, call: ModelCall, reply: StreamedReply) -> None:
        self._call = call
        self._reply = reply

    def __enter__(self) -> None:
        # Its server may ignore the limit, so count tokens from where it could have been reached.
        ticket, interruption = self._call.ticket, self._call.interruption
        if ticket.output_limit and interruption.stop is None and ticket.bounded_by() is not None:
            interruption.check_at = ticket.output_limit

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        call, reply = self._call, self._reply
        if error is None:
            call.succeeded(reply)
        elif isinstance(error, GeneratorExit):
            call.program.guard.watchdog.outside_collection(functools.partial(call.abandoned, reply))
        else:
            call.failed(reply, error)


def _chunks_inside(call: ModelCall) -> int:
    """For how many more chunks the model's code must be watched, in case it has yet to send."""
    if call.is_wrapper or call.passed_on:
        return sys.maxsize
    return 0 if call.exchange.requests else _CHUNKS_BEFORE_A_REQUEST


def _is_over(call: ModelCall, reply: StreamedReply, size: int) -> bool:
    """Raises `Stopped`, or says whether a rule trims the reply before its latest chunk."""
    stop = call.interruption.stop
    if stop is None:
        if not _has_passed_limit(call, reply, size):
            return False
        stop = call.cut()
    reply.withhold_last()
    if stop is not None:
        raise Stopped(stop)
    return True


@faults.contained("counting a stream's tokens")
def _has_passed_limit(call: ModelCall, reply: StreamedReply, size: int) -> bool:
    tokens, ticket, interruption = reply.least_tokens(), call.ticket, call.interruption
    while tokens > ticket.output_limit * call.demand.replies:
        if not extend_hold(call.program.guard, ticket):
            return True
    # No token is shorter than a character.
    interruption.check_at = size + ticket.output_limit * call.demand.replies - tokens
    if interruption.stop is not None:
        interruption.check_at = -1  # it was interrupted just now
    return False
