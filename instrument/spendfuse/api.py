"""The functions that programs call."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal

from spendfuse import runtime, startup
from spendfuse.guard.budget import Budget, Report
from spendfuse.guard.room import room_left
from spendfuse.guard.scope import Run, close_scope, current, open_scope
from spendfuse.guard.tickets import Ticket
from spendfuse.guard.waiting import aadmit, admit
from spendfuse.kill_handlers import on_kill
from spendfuse.langchain.labels import label_text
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


@contextmanager
def labels(**values: object) -> Iterator[None]:
    """Label every call made inside, ahead of the run's metadata. `None` leaves a label as it is."""
    if taken := {"model", "provider"}.intersection(values):
        raise ValueError(f"`{taken.pop()}` is read from the call itself, and can't be set")
    given = {
        read_label(name): text for name, value in values.items() if (text := label_text(value))
    }
    merged = {**current.get().labels, **given}
    if len(merged) > _MOST_LABELS:
        raise ValueError(f"a program may set at most {_MOST_LABELS} labels at once")
    opener = object()
    open_scope(opener, labels=merged)
    try:
        yield
    finally:
        close_scope(opener)


@contextmanager
def run() -> Iterator[str]:
    """Count every invoke inside as one run, and yield its id. Inside a run, it is that run."""
    from spendfuse.langchain.places import enclosing_run

    this = enclosing_run()
    if this is not None:
        yield this.id
        return
    this = Run(time.monotonic())
    open_scope(this, run=this)
    try:
        yield this.id
    finally:
        this.ended = True
        close_scope(this)


def remaining() -> dict[str, Decimal | int | float]:
    """The tightest room left here, by measure, as last heard. Unlimited measures are left out."""
    program = startup.start()
    room = room_left(program.guard, _question(program))
    return {measure: public_amount(measure, amount) for measure, amount in room.items()}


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
    from spendfuse.langchain.places import locate

    return locate(program, None).ticket(program)
