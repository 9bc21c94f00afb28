"""What passed between one model call and its provider: requests, their fates, and the usage."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Literal, Protocol

from spendfuse import faults
from spendfuse.pricing.usage import Reading, add_up
from spendfuse.providers.body import Body

Fate = Literal["unsent", "rejected", "unknown", "accepted"]
Failure = Literal["rejected", "unknown"]

# The errors of httpx, aiohttp and botocore that mean that no request went out.
_NEVER_CONNECTED = frozenset(
    {
        *("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol"),
        *("LocalProtocolError", "ClientConnectorError", "ConnectionTimeoutError", "InvalidURL"),
        *("EndpointConnectionError", "ConnectTimeoutError", "ProxyConnectionError"),
    }
)


class Gate(Protocol):
    """Admits each request that repeats a failed one. It refuses with a `BaseException`."""

    def retry(self, previous: Failure, /) -> None: ...

    async def aretry(self, previous: Failure, /) -> None: ...


class Abandoned(BaseException):
    """Stops a thread that still works for a call which has ended. No SDK retries it."""


class Attempt:
    """One request."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.stop: BaseException | None = None  # the exchange's, once that is aborted
        self.fate: Fate = "unknown"
        self.over = False  # nothing more will arrive, and the connection may be someone else's
        self.broken = False  # it failed, or its reply broke off
        self.repeated = False
        self.socket: Any = None
        self.is_released: Callable[[], bool] = bool
        self.close: Callable[[], object] | None = None
        self.aclose: Callable[[], Awaitable[object]] | None = None

    def connected(self, connection_socket: Any) -> None:
        self.socket = connection_socket
        # The call may have been stopped while there was no socket to shut.
        if self.stop is not None:
            self.hang_up()

    def answered(self, status: int) -> None:
        if status < 300:
            self.fate = "accepted"
        else:
            self.fate, self.over, self.broken = "rejected", True, True

    def failed(self, error: BaseException) -> None:
        """The request, or the reading of its reply, ended in `error`."""
        self.over = self.broken = True
        if self.fate == "unknown" and any(
            kind.__name__ in _NEVER_CONNECTED for kind in type(error).__mro__
        ):
            self.fate = "unsent"
        if isinstance(error, Exception):
            _raise_if_any(self.stop)

    def ended(self) -> None:
        """The reply has been read to its end."""
        self.over = True
        # To a reply that has no stated length, a connection that we shut looks like its end.
        _raise_if_any(self.stop)
        self.body.end()

    def watch(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Pass the reply's bytes on, reading along."""
        feed = self.body.feed
        try:
            for chunk in chunks:
                feed(chunk)
                yield chunk
        except Exception as error:
            self.failed(error)
            raise
        self.ended()

    def is_open(self) -> bool:
        return not self.over and not self.is_released()

    def hang_up(self) -> None:
        """Unlike closing, this is safe from any thread, and wakes one that waits to read."""
        if (connected := self.socket) is None or not self.is_open():
            return
        # Through a duplicate, which is a plain socket whatever TLS or an event loop made of it.
        with (
            contextlib.suppress(OSError),
            socket.fromfd(connected.fileno(), connected.family, connected.type) as duplicate,
        ):
            duplicate.shutdown(socket.SHUT_RDWR)


class Exchange:
    __slots__ = ("_attempts", "_gate", "closed", "requests", "stop")

    def __init__(self, gate: Gate) -> None:
        self._gate: Gate | None = gate
        self._attempts: list[Attempt] = []
        self.stop: BaseException | None = None
        self.requests = 0
        self.closed = False

    @property
    def fate(self) -> Fate:
        """Of the last request."""
        return self._attempts[-1].fate if self._attempts else "unsent"

    def reading(self) -> Reading | None:
        """What the provider reported; summed, if the call was sent in batches."""
        if not self._attempts:
            return None
        try:
            live = [a for a in self._attempts if not a.repeated and a.fate in _MAY_BE_BILLED]
            if not any(attempt.fate == "accepted" for attempt in live):
                return None
            return _combine([attempt.body.reading() for attempt in live])
        except Exception:
            faults.report("reading a provider's usage")
            return None

    @property
    def is_busy(self) -> bool:
        """Whether a reply is still on its way."""
        return any(attempt.is_open() for attempt in self._attempts)

    def set_aside(self) -> None:
        """The requests so far have been charged: from now on only later ones are reported."""
        self._attempts, self.requests = [], 0

    def abort(self, error: BaseException | None = None) -> None:
        """Break off from any thread. A stalled read raises `error`, as does any later request."""
        self.stop = self.stop or error or Abandoned()
        for attempt in self._attempts:
            attempt.stop = self.stop
            attempt.hang_up()

    def close(self) -> None:
        """End the exchange, and close whatever is open so that the provider stops."""
        for attempt in self._cut_open_attempts():
            if attempt.close:
                with contextlib.suppress(Exception):
                    attempt.close()

    async def aclose(self) -> None:
        for attempt in self._cut_open_attempts():
            with contextlib.suppress(Exception):
                if attempt.aclose:
                    await attempt.aclose()
                elif attempt.close:
                    attempt.close()

    def _cut_open_attempts(self) -> list[Attempt]:
        still_open = [attempt for attempt in self._attempts if attempt.is_open()]
        if still_open:
            # A sync client may be at work in another thread, and would send the request again.
            self.abort()
        # Threads and tasks that began during the call keep it in their context.
        self.closed = self.stop is None
        self._gate = None  # it holds us, and the cycle would keep the prompt until a collection
        for attempt in self._attempts:
            attempt.over = True
        return still_open

    # The rest is for the hooks.

    def begin(self, body: Body) -> Attempt:
        if (previous := self._failure_to_repeat()) and (gate := self._gate) is not None:
            gate.retry(previous)
        return self._add(body)

    async def abegin(self, body: Body) -> Attempt:
        if (previous := self._failure_to_repeat()) and (gate := self._gate) is not None:
            await gate.aretry(previous)
        return self._add(body)

    def forget(self, attempt: Attempt) -> None:
        """It was only redirected, and the request that follows is the same one."""
        self._attempts.remove(attempt)
        self.requests -= 1

    def _failure_to_repeat(self) -> Failure | None:
        """A request that follows no failure is the call's first, or another of its batches."""
        _raise_if_any(self.stop)
        for attempt in self._attempts[-_MOST_AT_ONCE:]:
            if attempt.broken and not attempt.repeated:
                attempt.repeated = True
                return "unknown" if attempt.fate in _MAY_BE_BILLED else "rejected"
        return None

    def _add(self, body: Body) -> Attempt:
        attempt = Attempt(body)
        self._attempts.append(attempt)
        if self.stop is not None:  # another thread has just aborted, and may have missed this one
            attempt.stop = self.stop
        self.requests += 1
        return attempt


_MAY_BE_BILLED = ("accepted", "unknown")
# Bedrock embeds one text a request, so a call can have very many; a failure is among the latest.
_MOST_AT_ONCE = 256

# Set while a model's own code runs for a call.
active: ContextVar[Exchange | None] = ContextVar("spendfuse_exchange", default=None)
# Set while a hook sends a request, since one HTTP client may be built on another.
sending: ContextVar[Attempt | None] = ContextVar("spendfuse_sending", default=None)


def watching() -> Exchange | None:
    """The exchange that a request made now belongs to."""
    exchange = active.get()
    return exchange if exchange and not exchange.closed and not sending.get() else None


def _raise_if_any(stop: BaseException | None) -> None:
    if stop is not None:
        raise stop from None


def _combine(readings: list[Reading]) -> Reading:
    if len(readings) == 1:
        return readings[0]
    passes = [
        each_pass
        for reading in readings
        if reading.usage
        for each_pass in reading.passes or [(None, reading.usage)]
    ]
    bills = [r.billed_nano_usd for r in readings if r.billed_nano_usd is not None]
    return replace(
        readings[0],
        usage=add_up(usage for _, usage in passes) if passes else None,
        passes=passes,
        billed_nano_usd=sum(bills) if len(bills) == len(readings) else None,
        complete=all(reading.complete for reading in readings),
        hit_limit=any(reading.hit_limit for reading in readings),
    )
