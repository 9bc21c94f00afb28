"""Runs, and what a program has opened around its calls: labels, budgets and `run()`."""

from __future__ import annotations

import os
import random
import sys
import threading
from collections.abc import Hashable, Mapping
from contextvars import ContextVar, Token
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from spendfuse import faults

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


@dataclass(slots=True, eq=False)
class Scope:
    labels: Mapping[str, str]
    budgets: tuple[Budget, ...] = ()
    run: Run | None = None
    branches: tuple[Branch, ...] = ()
    carried: Any = None  # the framework's place in a run, where the framework itself loses it
    opener: object = None
    outer: Scope | None = None
    closed: bool = False
    # In a thread: the scope that it was started under. It may be a worker, and outlive that.
    lender: Scope | None = None


NO_SCOPE = Scope({})
current: ContextVar[Scope] = ContextVar("spendfuse_scope", default=NO_SCOPE)


def current_scope() -> Scope:
    scope = current.get()
    if scope.lender is None or not scope.lender.closed:
        return scope
    # Its labels are now only defaults. A daemon is taken for a worker that serves others too.
    is_worker = threading.current_thread().daemon
    budgets = tuple(budget for budget in scope.budgets if budget.is_open or not is_worker)
    return replace(scope, labels={}, budgets=budgets, lender=None)


def open_scope(opener: object, **changes: Any) -> None:
    opened = replace(current_scope(), opener=opener, outer=current.get(), **changes)
    opened.closed, opened.lender = False, None
    current.set(opened)


def close_scope(opener: object) -> None:
    """Leave the opener's scope. Tokens won't do: a generator may end in another context."""
    scope: Scope | None = current.get()
    while scope is not None and scope.opener is not opener:
        scope = scope.outer
    if scope is not None:
        scope.closed = True
        current.set(scope.outer or NO_SCOPE)
    elif sys.exc_info()[0] is not GeneratorExit:
        faults.warn_once(
            "lost scope",
            "a `with` block of labels, run or Budget ended in another context than it began in, "
            "as a plain generator's does under a web framework, so it covered only the invokes "
            "begun before its first `yield`. Make the generator async",
        )


def release(token: Token[Any]) -> None:
    """Reset a variable after an await. A coroutine that is collected ends in another context."""
    try:  # noqa: SIM105 (this is on every call's path, and `suppress` is slower)
        token.var.reset(token)
    except ValueError:
        pass
