"""One instrumented program: its guard, its prices, and where its calls are reported."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from spendfuse import faults
from spendfuse.errors import BudgetExceeded, ConfigurationError
from spendfuse.guard import refusals
from spendfuse.guard.budget import Budget
from spendfuse.guard.calls import Call
from spendfuse.guard.guard import OFFLINE_SECONDS, Guard
from spendfuse.guard.plans import Plan
from spendfuse.guard.scope import Run, ids
from spendfuse.pricing.book import PriceBook
from spendfuse.rules.model import RuleSet
from spendfuse.telemetry.metrics import Metrics
from spendfuse.telemetry.spans import Spans, end_call

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_POLL_SECONDS = 0.005

# Hooks stay in place once installed; with no runtime they only pass calls on.
active: Runtime | None = None


def variable_is_set() -> bool:
    get = os.environ.get
    return bool(get("SPENDFUSE_RULES", "").strip() or get("SPENDFUSE_URL", "").strip())


class Policy:
    """What hooks need to know of a set of rules before they have a call's labels."""

    def __init__(self, rules: RuleSet) -> None:
        self.book = PriceBook(rules)
        # Each label's keys stand in order of preference.
        self.labels_by_key = [
            (key, label) for label, keys in rules.label_keys().items() for key in keys
        ]
        self.all_label_keys = frozenset(key for key, _ in self.labels_by_key)
        self.reshapes = any(rule.action in ("trim", "downgrade") for rule in rules.rules)
        self.measures = frozenset(measure for rule in rules.rules for measure in rule.measures)


class Runtime:
    def __init__(
        self, guard: Guard, spans: Spans, metrics: Metrics, on_variable: Callable[[], object]
    ) -> None:
        self._on_variable = on_variable
        self.guard = guard
        self.spans = spans
        self.metrics = metrics
        self.service = "python"
        self.must_guard = False  # SPENDFUSE_RULES or SPENDFUSE_URL is set
        self.offline_allow = False
        self.error: ConfigurationError | None = None
        self.policy = Policy(guard.rules)
        self.ready = False  # if not, a call must go through `wait_until_ready` first
        self._give_up_at: float | None = None
        guard.on_rules = self._adopt

    def fail(self, problem: str) -> None:
        """Say what is wrong, once, and refuse every model call from now on."""
        if self.error is None:
            self.error, self.ready = ConfigurationError(problem), False
            faults.say_error(f"{problem}\nEvery model call is refused until this is mended.")

    def wait_until_ready(self) -> None:
        while self._awaits_rules():
            time.sleep(_POLL_SECONDS)

    async def await_ready(self) -> None:
        while self._awaits_rules():
            await asyncio.sleep(_POLL_SECONDS)

    def new_call(self, plan: Plan, run: Run) -> Call:
        operation: Any = plan.operation
        span_id = ids.getrandbits(64)
        return Call(
            operation, plan.labels, run.id, run.trace_id, span_id, 0, time.time_ns(), plan.memo
        )

    def report(self, call: Call, span: Span | None, budgets: Sequence[Budget]) -> None:
        """Tell everyone who listens that a call has ended."""
        call.ended_ns = time.time_ns()
        if (fleet := self.guard.fleet) is not None:
            fleet.finished(call)
        for budget in budgets:
            budget.record(call)
        if span is not None:
            end_call(span, call)
        self.metrics.record(call)

    def _adopt(self, rules: RuleSet) -> None:
        self.policy = Policy(rules)
        self.ready = self.must_guard and self.error is None

    def _awaits_rules(self) -> bool:
        # `load_dotenv()` often comes after the imports.
        if not self.must_guard and variable_is_set():
            self._on_variable()
        if self.error is not None:
            raise self.error.copy()
        fleet, now = self.guard.fleet, time.monotonic()
        if self.guard.rules_known or not self.must_guard:
            return False
        self._give_up_at = self._give_up_at or now + (3 if self.offline_allow else OFFLINE_SECONDS)
        if self.offline_allow:
            # A collector that answers is worth a short wait: a script may make only one call.
            return now < self._give_up_at and not (fleet and fleet.unreachable_seconds())
        if now >= self._give_up_at:
            raise refusals.no_rules()
        return True


def mark_stopped(call: Call, stop: BudgetExceeded, *, sent: bool) -> None:
    call.outcome = "cut" if sent else "refused"
    call.rule, call.cause, call.action = stop.rule, stop.cause, "block"
    call.error_type = type(stop).__name__
