"""A made-up clock, and a collector's shared accounts kept in memory."""

from __future__ import annotations

from collections.abc import Hashable
from datetime import UTC, datetime

from spendfuse.guard.accounts import Account
from spendfuse.guard.calls import Call
from spendfuse.rules.measures import Measure
from spendfuse.rules.model import Key, Rule
from spendfuse.rules.windows import window_bounds
from spendfuse_collector.alerts.thresholds import crossed_thresholds, reached_thresholds
from spendfuse_collector.budgets.series import SESSION_IDLE_SECONDS, forgets_idle_accounts
from spendfuse_collector.store.accounts import exhausts

_FIRST_SWEEP = 1024
# Calls come in the order in which they ended, so one may start in a window that has closed.
_LATE_SECONDS = 3600


class MadeUpClock:
    now = 0.0

    def monotonic(self) -> float:
        return self.now

    def time(self) -> float:
        return self.now


class MemoryAccount(Account):
    """The whole of a shared account. As no other process has a part, it needs no lease."""

    __slots__ = ("exhausted", "noted_spent", "refused_under", "told_percent", "used_at")

    def __init__(self, rule: Rule, key: Key, measure: Measure, resets_at: datetime | None) -> None:
        super().__init__(rule, key, measure, resets_at)
        self.exhausted = False
        self.noted_spent = 0
        self.refused_under: int | None = None
        self.told_percent = 0.0
        self.used_at = 0.0

    def note(self, limit: int, *, refused: bool) -> float | None:
        """Look at the account as the collector does after a call. Returns a threshold to tell."""
        before, was_exhausted = self.noted_spent, self.exhausted
        if refused and exhausts(self.spent, limit, after_refusal=True):
            self.refused_under = limit
        self.noted_spent = self.spent
        self.exhausted = exhausts(self.spent, limit, after_refusal=self.refused_under == limit)
        reached = reached_thresholds(self.rule.alert.at, limit, self.spent, self.exhausted)
        if reached and (
            reached[-1] > self.told_percent
            or crossed_thresholds(reached, limit, before, self.spent, was_exhausted, self.exhausted)
        ):
            self.told_percent = max(self.told_percent, reached[-1])
            return reached[-1]
        return None

    def is_over(self, now: float) -> bool:
        if self.resets_at is not None:
            return self.resets_at.timestamp() + _LATE_SECONDS < now
        return self.used_at + SESSION_IDLE_SECONDS < now and forgets_idle_accounts(self.rule)


class MemoryFleet:
    def __init__(self, clock: MadeUpClock) -> None:
        self._clock = clock
        self._accounts: dict[Hashable, MemoryAccount] = {}
        self._sweep_at = _FIRST_SWEEP

    def account(self, rule: Rule, key: Key, measure: Measure) -> MemoryAccount:
        now = self._clock.now
        end = window_bounds(rule.window, rule.timezone, now)[1] if rule.window else None
        slot = rule.name, key, measure, end
        account = self._accounts.get(slot)
        if account is None or (end is None and account.is_over(now)):
            if len(self._accounts) >= self._sweep_at:
                self._accounts = {s: a for s, a in self._accounts.items() if not a.is_over(now)}
                self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._accounts))
            resets_at = None if end is None else datetime.fromtimestamp(end, UTC)
            account = self._accounts[slot] = MemoryAccount(rule, key, measure, resets_at)
        account.used_at = now
        return account

    def ask(self) -> None:
        pass

    def unreachable_seconds(self) -> float:
        return 0

    def sending(self, call: Call) -> None:
        pass

    def finished(self, call: Call) -> None:
        pass

    def flush(self, timeout_seconds: float) -> bool:
        return True

    def close(self) -> None:
        pass
