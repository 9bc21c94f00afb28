"""One call's passage through the guard."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from spendfuse.errors import BudgetExceeded
from spendfuse.guard.accounts import Account
from spendfuse.guard.demand import Bound, Demand
from spendfuse.guard.fleet import Need
from spendfuse.guard.plans import Claim, Plan, Terms
from spendfuse.guard.scope import Branch, Run, Tally

if TYPE_CHECKING:
    from spendfuse.guard.budget import Budget

# The task that last began a stream or a run here. The tasks and threads that it starts inherit
# this, so that a call under `gather` or `to_thread` can be seen to hold up that task's stream.
reader: ContextVar[int] = ContextVar("spendfuse_reader", default=0)


class Step:
    """One of the nested steps of a run that lead to a call."""

    __slots__ = ("failed", "on_behalf_of", "outer", "owner")

    def __init__(self, owner: int, outer: Step | None) -> None:
        self.owner = owner  # the thread or task that began it
        self.on_behalf_of = reader.get()
        self.outer = outer
        self.failed = False


@dataclass(slots=True, eq=False)
class Ticket:
    """A call, or with no demand a question about the room for one."""

    plan: Plan
    run: Run
    demand: Demand | None
    budgets: Sequence[Budget] = ()
    branches: Sequence[Branch] = ()
    step: Step | None = None

    # The decision: `granted` or `stop`; neither while it waits.
    granted: bool = False
    stop: BudgetExceeded | None = None
    holds: Sequence[tuple[Claim, Account, int]] = ()
    bound: Bound | None = None
    output_limit: int = 0
    limited_by: Claim | None = None  # why `output_limit` is below the request's own
    limited_on: Account | None = None
    deadline: float = math.inf
    deadline_claim: tuple[Claim, Tally] | None = None
    crossed: Sequence[str] = ()
    retrying: bool = False  # the request is built by now, so its output limit can't change
    only_stale: bool = False  # a question that just refreshes the accounts of `downgrade` rules

    # While it waits.
    number: int = 0
    needs: Sequence[Need] = ()
    short: Sequence[tuple[Claim, Account]] = ()
    waiting_since: float = 0.0
    answered: bool = False
    progress: object = None
    moved_at: float = 0.0
    jumps_queue: bool = False
    wake: Callable[[], object] | None = None

    # To tell when a call would wait on itself.
    thread: int = 0
    is_async: bool = False
    paused_at: int = 0  # how far a stream has come, while its reader has the turn; else 0

    # Set by the caller: breaks off the request in flight. Called from any thread.
    interrupt: Callable[[BudgetExceeded], object] | None = None
    # For a stream: ends it as if its reader had left.
    abandon: Callable[[], object] | None = None
    last_seen_at: int = 0  # `paused_at`, when the watchdog last looked

    @property
    def labels(self) -> Mapping[str, str]:
        return self.plan.labels

    @property
    def decided(self) -> bool:
        return self.granted or self.stop is not None

    def bounded_by(self) -> tuple[Claim, Account | None] | None:
        """The limit that relies on the reply ending at `output_limit`, if any does."""
        if self.limited_by is not None:
            return self.limited_by, self.limited_on
        for claim, account, held in self.holds:
            if held and claim.measure in ("usd", "tokens", "output_tokens"):
                return claim, account
        return None

    def steps(self) -> list[Step]:
        steps, step = [], self.step
        while step is not None:
            steps.append(step)
            step = step.outer
        return steps

    def is_orphan(self) -> bool:
        """Whether it is a stream beneath a failed step, which may never be read again."""
        return self.abandon is not None and any(step.failed for step in self.steps())

    def terms(self) -> list[tuple[Terms, Tally]]:
        """Every set of limits that binds it, with where their local totals are kept."""
        terms: list[tuple[Terms, Tally]] = [(self.plan, self.run)]
        for budget in self.budgets:
            terms.append((budget.terms, budget))
        return terms
