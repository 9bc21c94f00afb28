"""`Budget`: a limit around a block of code."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from typing import ClassVar, Self

from spendfuse import faults
from spendfuse.guard.calls import Call
from spendfuse.guard.plans import Terms
from spendfuse.guard.scope import Tally, close_scope, current_scope, open_scope
from spendfuse.rules.measures import Measure, parse_amount, usd_text
from spendfuse.rules.model import Rule

_NO_STAGE = "(none)"


@dataclass(frozen=True)
class Report:
    """What a `Budget` has paid for, in all and by stage."""

    calls: int = 0
    refused: int = 0
    unpriced: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: Decimal = Decimal(0)
    stages: dict[str, Report] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __str__(self) -> str:
        rows = [("stage", "calls", "refused", "tokens", "cost")]
        for name, part in (*self.stages.items(), ("total", self)):
            cost = f"${part.usd:,.4f}"
            cost += f" + {part.unpriced} unpriced" if part.unpriced else ""
            rows.append((name, f"{part.calls:,}", f"{part.refused:,}", f"{part.tokens:,}", cost))
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
        )


class Budget(Tally):
    """Limits every model call made inside `with` or `async with`, in threads and tasks too.

    Budgets nest, and one may be entered again later: it keeps what was spent. `seconds` counts
    only the time inside it.
    """

    # Set by the public package, so that a Budget never guards nothing in silence.
    on_enter: ClassVar[Callable[[], object] | None] = None

    def __init__(
        self,
        *,
        usd: Decimal | float | str | None = None,
        tokens: int | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        calls: int | None = None,
        seconds: float | timedelta | None = None,
        tool_repeats: int | None = None,
        node_visits: int | None = None,
        branches: int | None = None,
        name: str = "Budget",
    ) -> None:
        super().__init__(0.0)
        given: dict[Measure, object] = {
            "usd": usd,
            "tokens": tokens,
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "calls": calls,
            "seconds": seconds.total_seconds() if isinstance(seconds, timedelta) else seconds,
            "tool_repeats": tool_repeats,
            "node_visits": node_visits,
            "branches": branches,
        }
        limit = {measure: value for measure, value in given.items() if value is not None}
        for measure, value in limit.items():
            try:
                parse_amount(measure, value)
            except ValueError as error:
                raise ValueError(f"Budget({measure}=...): {error}") from None
        rules = [Rule.model_validate({"name": name, "per": "run", "limit": limit})] if limit else []
        self.terms = Terms(rules, {})
        self._lock = threading.Lock()
        self._process_id = os.getpid()
        self._entered = 0
        self._seconds_used = 0.0
        self._stages: dict[str, list[int]] = {}

    def __enter__(self) -> Self:
        if Budget.on_enter is not None:
            Budget.on_enter()
        with self._lock:
            if not self._entered:
                self.started, self.latch = time.monotonic() - self._seconds_used, None
            self._entered += 1
        budgets = current_scope().budgets
        open_scope(self, budgets=budgets if self in budgets else (*budgets, self))
        return self

    def __exit__(self, *_: object) -> None:
        close_scope(self)
        with self._lock:
            self._entered -= 1
            self._seconds_used = time.monotonic() - self.started

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    @property
    def is_open(self) -> bool:
        return self._entered > 0

    def report(self) -> Report:
        """Tokens and cost so far."""
        with self._lock:
            stages = {name: list(totals) for name, totals in self._stages.items()}
        total = [sum(column) for column in zip([0] * 6, *stages.values(), strict=True)]
        return _report(total, {name: _report(totals, {}) for name, totals in stages.items()})

    def record(self, call: Call) -> None:
        """Add an ended call to the report."""
        if os.getpid() != self._process_id:
            faults.warn_once(
                "forked budget",
                "a Budget is not shared with other processes: each forked one spends a copy of "
                "it. For one cap across processes, use a shared rule and `spendfuse run`",
            )
        usage = call.usage
        amounts = (
            call.requests,
            call.outcome == "refused",
            call.cost_nano_usd is None,
            usage.input_tokens if usage else 0,
            usage.output_tokens if usage else 0,
            call.cost_nano_usd or 0,
        )
        with self._lock:
            totals = self._stages.setdefault(call.labels.get("stage", _NO_STAGE), [0] * 6)
            for position, amount in enumerate(amounts):
                totals[position] += amount


def _report(totals: list[int], stages: dict[str, Report]) -> Report:
    calls, refused, unpriced, input_tokens, output_tokens, nano_usd = totals
    usd = Decimal(usd_text(nano_usd))
    return Report(calls, refused, unpriced, input_tokens, output_tokens, usd, stages)
