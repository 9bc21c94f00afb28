"""Breaks off a call in flight, for a kill or a deadline, from whichever thread learns of it."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from typing import Any

from spendfuse.errors import BudgetExceeded
from spendfuse.providers.exchange import Exchange


class Stopped(BaseException):
    """Takes a refusal out through a provider's SDK, which would retry or wrap an `Exception`."""

    def __init__(self, refusal: BudgetExceeded) -> None:
        super().__init__()
        self.refusal = refusal


class Interruption:
    __slots__ = ("_cancelled", "_exchange", "check_at", "is_stream", "loop", "stop", "task")

    def __init__(self, exchange: Exchange) -> None:
        self.stop: BudgetExceeded | None = None
        self.is_stream = False
        self.check_at = sys.maxsize  # how much of a stream may arrive before its reader looks here
        self.loop: asyncio.AbstractEventLoop | None = None
        self.task: asyncio.Task[Any] | None = None  # while it awaits the model
        self._cancelled: asyncio.Task[Any] | None = None
        self._exchange = exchange

    def interrupt(self, stop: BudgetExceeded) -> None:
        if self.stop is not None:
            return
        if stop.cause == "killed" and self.loop is None and not self.is_stream:
            return  # a plain call is billed in full either way, so its thread may as well have it
        self.stop, self.check_at = stop, -1
        self._exchange.abort(Stopped(stop))
        if self.loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                self.loop.call_soon_threadsafe(self._cancel)

    def explain(self, error: BaseException) -> BaseException:
        """The error, or our stop if that is what caused it."""
        cancelled, self._cancelled, self.task = self._cancelled, None, None
        # If the program has cancelled the task too, its cancellation must go through.
        only_ours = cancelled is not None and cancelled.uncancel() == 0
        if self.stop is None or isinstance(error, Stopped):
            return error
        if isinstance(error, Exception) or (
            only_ours and isinstance(error, asyncio.CancelledError)
        ):
            return Stopped(self.stop)
        return error

    def _cancel(self) -> None:
        """For a model that isn't waiting on a socket that we know of."""
        if self.task is not None:
            self._cancelled = self.task
            self.task.cancel()
