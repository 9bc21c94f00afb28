"""Watches model requests that go through aiohttp, as Google's async ones do."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

import wrapt

from spendfuse import faults
from spendfuse.providers.body import Body
from spendfuse.providers.exchange import Attempt, watching
from spendfuse.providers.routes import reply_format


async def request(
    wrapped: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    exchange = watching()
    kind = exchange and len(args) >= 2 and reply_format(args[0], urlsplit(str(args[1])).path)
    if not exchange or not kind:
        return await wrapped(*args, **kwargs)
    attempt = await exchange.abegin(Body(kind()))
    try:
        response = await wrapped(*args, **kwargs)
    except BaseException as error:
        attempt.failed(error)
        raise
    try:
        _follow(attempt, response)
    except Exception:
        faults.report("following a response")
    return response


def _follow(attempt: Attempt, response: Any) -> None:
    attempt.answered(response.status)
    if attempt.over:
        return

    async def aclose() -> None:
        response.close()

    attempt.aclose = aclose
    attempt.is_released = lambda: response.connection is None
    if response.connection and response.connection.transport:
        attempt.connected(response.connection.transport.get_extra_info("socket"))
    response.content = _WatchedContent(response.content, attempt)


class _WatchedContent(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, content: Any, attempt: Attempt) -> None:
        super().__init__(content)
        self._self_attempt = attempt

    async def _watch(self, reading: Awaitable[bytes]) -> bytes:
        attempt = self._self_attempt
        try:
            chunk = await reading
        except Exception as error:
            attempt.failed(error)
            raise
        attempt.body.feed(chunk)
        if self.__wrapped__.at_eof():
            attempt.ended()
        return chunk

    def read(self, n: int = -1) -> Awaitable[bytes]:
        return self._watch(self.__wrapped__.read(n))

    def readline(self, **options: Any) -> Awaitable[bytes]:
        return self._watch(self.__wrapped__.readline(**options))

    async def iter_any(self) -> AsyncIterator[bytes]:
        while chunk := await self._watch(self.__wrapped__.readany()):
            yield chunk
