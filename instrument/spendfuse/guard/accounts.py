"""Accounts: what has been spent and held against one limit."""

from __future__ import annotations

from datetime import datetime
from typing import NamedTuple

from spendfuse.rules.measures import BILLED_MEASURES, Measure
from spendfuse.rules.model import Key, Rule


class Standing(NamedTuple):
    """An account's figures, as a refusal states them."""

    limit: int
    spent: int
    resets_at: datetime | None


class Account:
    """One (rule, label values, window, measure) that lives in this process.

    A lease on a shared account is a subclass. `limit` is an argument because each call's labels
    choose it. All use is under the guard's lock.
    """

    __slots__ = ("held", "index", "kept", "key", "measure", "resets_at", "rule", "spent")

    shared = False

    def __init__(
        self, rule: Rule, key: Key, measure: Measure, resets_at: datetime | None = None
    ) -> None:
        self.rule = rule
        self.key = key
        self.measure = measure
        self.index = BILLED_MEASURES.index(measure)
        self.resets_at = resets_at
        self.spent = 0
        self.held = 0  # by calls in flight
        self.kept = 0  # for ended calls that may have been billed more than their estimate

    def free(self, limit: int) -> int:
        """What a call may hold right now."""
        return limit - self.spent - self.kept - self.held

    def unspent(self, limit: int) -> int:
        """What would be free if every call in flight cost nothing."""
        return limit - self.spent - self.kept

    def standing(self, limit: int) -> Standing:
        return Standing(limit, self.spent + self.kept, self.resets_at)

    def stale(self) -> bool:
        """Whether `unspent` is too old, or unknown, for a downgrade to be decided on it."""
        return False

    def lease_name(self) -> str | None:
        """How a span names this account to the collector, if a lease pays for its calls."""
        return None

    def hold(self, amount: int) -> None:
        self.held += amount

    def settle(self, held: int, cost: int, kept: int) -> None:
        """End a hold of `held`, at `cost`. A `downgrade` or `alert` rule's holds are 0."""
        self.held -= held
        self.spent += cost
        self.kept += kept
