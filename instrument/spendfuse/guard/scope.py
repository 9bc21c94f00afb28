"""Runs, and what a program has opened around its calls: labels, budgets and `run()`."""

from __future__ import annotations

import os
import random
from collections.abc import Hashable, Mapping
from contextvars import ContextVar, Token
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spendfuse.errors import BudgetExceeded
    from spendfuse.guard.accounts import Account
    from spendfuse.guard.budget import Budget

# Not the module's generator: programs seed that one, and their results depend on its sequence.
ids = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ids.seed)

# A fan-out, and one of its branches.
Branch = tuple[Hashable, Hashable]


class Tally:
    """What one run or `Budget` has used."""

    __slots__ = ("accounts", "counted", "latch", "started")

    def __init__(self, started: float) -> None:
        self.started = started  # on the guard's monotonic clock
        self.accounts: dict[Hashable, Account] = {}
        self.counted: dict[Hashable, Any] = {}
        self.latch: BudgetExceeded | None = None  # never raised itself, so it pins no frames


class Run(Tally):
    """One top-level invoke, stream or batch item, with all that happens beneath it."""

    __slots__ = ("crossed", "ended", "id", "labels", "trace_id")

    def __init__(self, started: float) -> None:
        Tally.__init__(self, started)
        self.trace_id = ids.getrandbits(128)  # for calls that no tracer gives one
        self.id = self.trace_id.to_bytes(16)[:8].hex()
        self.labels: Mapping[str, str] = {}  # the program's own, on its latest call
        self.crossed: list[str] = []  # thresholds that its next call will report
        self.ended = False


@dataclass(slots=True)
class Scope:
    """Never changed once it is set."""

    labels: Mapping[str, str]
    budgets: tuple[Budget, ...] = ()
    run: Run | None = None
    branches: tuple[Branch, ...] = ()
    carried: Any = None  # the framework's place in a run, where the framework itself loses it
    opener: object = None
    outer: Scope | None = None


NO_SCOPE = Scope({})
current: ContextVar[Scope] = ContextVar("spendfuse_scope", default=NO_SCOPE)


def open_scope(opener: object, **changes: Any) -> None:
    outer = current.get()
    current.set(replace(outer, opener=opener, outer=outer, **changes))


def close_scope(opener: object) -> None:
    """Leave the opener's scope. Tokens won't do: a generator may end in another context."""
    scope: Scope | None = current.get()
    while scope is not None and scope.opener is not opener:
        scope = scope.outer
    if scope is not None:
        current.set(scope.outer or NO_SCOPE)


def release(token: Token[Any]) -> None:
    """Reset a variable after an await. A coroutine that is collected ends in another context."""
    try:  # noqa: SIM105 (this is on every call's path, and `suppress` is slower)
        token.var.reset(token)
    except ValueError:
        pass
