"""The functions that programs call."""

from __future__ import annotations

import time
from decimal import Decimal
from typing import TypedDict, cast

from spendfuse import runtime, startup
from spendfuse.guard.budget import Budget, Report
from spendfuse.guard.room import room_left
from spendfuse.guard.scope import Run, close_scope, current_scope, open_scope
from spendfuse.guard.tickets import Ticket
from spendfuse.guard.waiting import aadmit, admit
from spendfuse.kill_handlers import on_kill
from spendfuse.langchain.labels import label_text
from spendfuse.langchain.places import enclosing_run, locate
from spendfuse.rules.labels import BUILT_IN_LABELS, read_label
from spendfuse.rules.measures import public_amount
from spendfuse.wire.labels import MAX_LABELS

__all__ = [
    "Budget",
    "Report",
    "aensure",
    "ensure",
    "flush",
    "labels",
    "on_kill",
    "remaining",
    "run",
]

_MOST_LABELS = MAX_LABELS - len(BUILT_IN_LABELS)

Budget.on_enter = startup.start


class Remaining(TypedDict, total=False):
    usd: Decimal
    tokens: int
    input_tokens: int
    output_tokens: int
    calls: int
    seconds: float


# These two are classes because `contextmanager` would make them decorators too, which on an
# `async def` would end before it began.
class labels:
    """Label every call made inside, ahead of the run's metadata. `None` leaves a label as it is."""

    def __init__(self, **values: object) -> None:
        if taken := {"model", "provider"}.intersection(values):
            raise ValueError(f"`{taken.pop()}` is read from the call itself, and can't be set")
        self._labels = {
            read_label(name): text for name, value in values.items() if (text := label_text(value))
        }

    def __enter__(self) -> None:
        merged = {**current_scope().labels, **self._labels}
        if len(merged) > _MOST_LABELS:
            raise ValueError(f"a program may set at most {_MOST_LABELS} labels at once")
        open_scope(self, labels=merged)

    def __exit__(self, *_: object) -> None:
        close_scope(self)


class run:
    """Count every invoke inside as one run, and give its id. Inside a run, it is that run."""

    _run: Run | None = None

    def __enter__(self) -> str:
        if (outer := enclosing_run()) is not None:
            return outer.id
        self._run = Run(time.monotonic())
        open_scope(self, run=self._run)
        return self._run.id

    def __exit__(self, *_: object) -> None:
        if self._run is not None:
            self._run.ended = True
            close_scope(self)


def remaining() -> Remaining:
    """The tightest room left here, by measure, as last heard. Unlimited measures are left out."""
    program = startup.start()
    room = room_left(program.guard, _question(program))
    return cast("Remaining", {name: public_amount(name, amount) for name, amount in room.items()})


def ensure() -> None:
    """Raise what a model call made here would, asking the collector if need be."""
    program = startup.start()
    program.wait_until_ready()
    admit(program.guard, _question(program))


async def aensure() -> None:
    """As `ensure`, without blocking the event loop."""
    program = startup.start()
    await program.await_ready()
    await aadmit(program.guard, _question(program))


def flush(timeout_seconds: float = 5.0) -> bool:
    """Wait until the collector has every ended call. False if the time ran out first."""
    fleet = runtime.active.guard.fleet if runtime.active else None
    return fleet is None or fleet.flush(timeout_seconds)


def _question(program: runtime.Runtime) -> Ticket:
    return locate(program, None).ticket(program)
