"""Runs the program's `on_kill` functions."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

from spendfuse import faults, runtime
from spendfuse.guard.refusals import match_as_typed
from spendfuse.wire import kills as wire


@dataclass(frozen=True)
class Kill:
    id: str
    match: Mapping[str, str | list[str]]  # empty when everything is stopped
    reason: str
    expires_at: datetime | None


Handler = TypeVar("Handler", bound=Callable[[Kill], Any])

# Each with the ids of the kills in force that it has been told of.
_handlers: list[tuple[Callable[[Kill], Any], set[str]]] = []
_lock = threading.Lock()


def on_kill(handler: Handler) -> Handler:
    """Call `handler(kill)` once for each kill, those already in force too, in its own thread.

    Every process hears of every kill: `kill.match` says whom it stops.
    """
    _handlers.append((handler, set()))
    if runtime.active is not None:
        tell(runtime.active.guard.kills)
    return handler


def tell(in_force: Sequence[wire.Kill]) -> None:
    with _lock:
        for handler, told in _handlers:
            if news := [kill for kill in in_force if kill.id not in told]:
                threading.Thread(
                    target=_run, args=(handler, news), name="spendfuse-on-kill", daemon=True
                ).start()
            told.clear()
            told.update(kill.id for kill in in_force)


def _run(handler: Callable[[Kill], Any], kills: Sequence[wire.Kill]) -> None:
    for kill in kills:
        try:
            result = handler(Kill(kill.id, match_as_typed(kill), kill.reason, kill.expires_at))
            if inspect.iscoroutine(result):
                asyncio.run(result)
        except Exception:
            faults.logger.exception("spendfuse: an on_kill function raised")
