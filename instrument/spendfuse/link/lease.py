"""A shared account as one process sees it: its own totals, under a ceiling from the collector."""

from __future__ import annotations

import math
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from spendfuse.guard.accounts import Account, Standing
from spendfuse.rules.measures import MAX_AMOUNT, Measure
from spendfuse.rules.model import Key, Rule
from spendfuse.rules.windows import window_bounds
from spendfuse.wire.leases import Grant, LeaseName, Report, account_tag, limit_in_force

if TYPE_CHECKING:
    from spendfuse.link.holder import Holder

HEADROOM_SECONDS = 30.0
# A `downgrade` account's figures are renewed in the background after the first of these ages,
# and a call waits for new ones after the second.
RENEW_SECONDS = 1.0
STALE_SECONDS = 5.0
NEAR_CALLS = 16  # within so many calls of its limit, each call waits for new figures


class Lease(Account):
    """All use is under the guard's lock."""

    __slots__ = (
        "blind",
        "ceiling",
        "fixed_limit",
        "heard_at",
        "holder",
        "last_cost",
        "last_hold",
        "limit",
        "name",
        "number",
        "others_spent",
        "others_taken",
        "peak",
        "raised_limit",
        "recent",
        "report_above",
        "reported_at",
        "reported_spent",
        "retired",
        "retry_at",
        "scarce",
        "sent_seq",
        "tag",
        "used_at",
        "valid_until",
        "valid_until_epoch",
        "window_start",
    )

    shared = True

    def __init__(self, holder: Holder, number: int, rule: Rule, key: Key, measure: Measure) -> None:
        super().__init__(rule, key, measure)
        self.holder = holder
        self.number = number
        self.tag = account_tag(rule, measure)
        self.limit = rule.limit.get(measure, 0)
        self.used_at = self.reported_at = holder.now()
        self.sent_seq = 0
        self.retired = False
        self.blind = False  # it paid for calls, offline, before the collector knew of it

        # From the collector.
        self.name: str | None = None
        self.window_start: int | None = None
        self.valid_until = self.valid_until_epoch = math.inf
        self.heard_at = self.retry_at = -math.inf
        self.ceiling = self.others_spent = self.others_taken = self.raised_limit = 0
        self.fixed_limit: int | None = None
        self.scarce = False

        # What sizes the next top-up, and when it is due.
        self.last_cost = self.last_hold = self.peak = self.recent = self.reported_spent = 0
        self.report_above = 0

        if rule.window:  # by our own clock, until the collector's has spoken
            epoch_seconds = holder.epoch_seconds()
            _, end = window_bounds(rule.window, rule.timezone, epoch_seconds)
            self.resets_at = datetime.fromtimestamp(end, UTC)
            self._last_until(self.used_at + end - epoch_seconds)

    @property
    def used(self) -> int:
        return self.spent + self.kept + self.held

    def free(self, limit: int) -> int:
        self.limit = limit
        # Credit that was granted under a higher limit is no use to a call with a lower one.
        room = limit_in_force(limit, self.fixed_limit, self.raised_limit) - self.others_taken
        if room > self.ceiling and not self.goes_on_offline():
            room = self.ceiling
        return room - self.spent - self.kept - self.held

    def unspent(self, limit: int) -> int:
        self.limit = limit
        limit = limit_in_force(limit, self.fixed_limit, self.raised_limit)
        return limit - self.others_spent - self.spent - self.kept

    def standing(self, limit: int) -> Standing:
        return Standing(
            limit_in_force(limit, self.fixed_limit, self.raised_limit),
            self.others_spent + self.spent + self.kept,
            self.resets_at,
        )

    def stale(self) -> bool:
        age_seconds = self.holder.now() - self.heard_at
        if (
            age_seconds > STALE_SECONDS
            or 0 < self.unspent(self.limit) <= NEAR_CALLS * self.last_cost
        ):
            return self.holder.failing_since is None
        if age_seconds > RENEW_SECONDS:
            self.holder.report_soon(self)
        return False

    def lease_name(self) -> str | None:
        return self.name

    def hold(self, amount: int) -> None:
        self.held += amount
        self.last_hold = amount
        if self.held > self.peak:
            self.peak = self.held
        if self.name is None and amount:
            self.blind = True

    def settle(self, held: int, cost: int, kept: int) -> None:
        Account.settle(self, held, cost, kept)
        self.last_cost = cost
        if self.name is None:
            return
        if kept:
            self.holder.on_kept(self.number, self.kept)
            self.holder.report_soon(self)
        elif self.scarce or self.retired or self.spent + self.kept > self.report_above:
            self.holder.report_soon(self)

    def goes_on_offline(self) -> bool:
        """Whether calls are judged by the room last known, with no collector to ask."""
        if self.holder.failing_since is None or self.retired:
            return False
        offline = self.rule.offline or self.holder.offline
        return offline == "allow" or not self.rule.holds_money

    def report(self, seq: int, now: float) -> Report:
        """Lower the ceiling to what is still wanted, and only then tell the collector."""
        elapsed_seconds = max(now - self.reported_at, HEADROOM_SECONDS / 1e6)
        self.recent = int(
            self.recent * math.exp(-elapsed_seconds / HEADROOM_SECONDS)
            + (self.spent - self.reported_spent) * min(1, HEADROOM_SECONDS / elapsed_seconds)
        )
        self.sent_seq, self.reported_at, self.reported_spent = seq, now, self.spent
        wants_credit = self.rule.holds_money and not self.retired
        peak = max(self.peak, self.last_hold, self.held) if wants_credit else 0
        headroom = max(self.recent, self.last_hold) if wants_credit else 0
        wanted = self.used if self.scarce else self.spent + self.kept + peak + headroom
        self.ceiling = min(self.ceiling, wanted)
        # Calls from before it had a name don't name it, so the ledger alone accounts for them.
        spent, kept, held = (self.spent, self.kept, self.held) if self.name else (0, 0, 0)
        return Report(
            number=self.number,
            tag=self.tag,
            key=self.key,
            window_start=self.window_start,
            limit=self.limit,
            spent=spent,
            kept=kept,
            held=held,
            ceiling=self.ceiling,
            peak=min(peak, MAX_AMOUNT),
            headroom=min(headroom, MAX_AMOUNT),
            closing=self.retired and not held,
        )

    def adopt(self, grant: Grant, sent_at: float) -> None:
        if self.name is None:
            self.spent = self.kept = self.reported_spent = 0
            self.window_start, window_end = grant.window
            self.name = str(LeaseName(self.tag, self.window_start, self.holder.id, self.number))
            self.resets_at = datetime.fromtimestamp(window_end, UTC) if window_end else None
        # Counted from the sending, so that the lease ends no later than its window.
        if grant.valid_seconds is not None:
            self._last_until(sent_at + grant.valid_seconds)
        self.heard_at, self.retry_at = sent_at, sent_at + grant.retry_seconds
        self.ceiling, self.scarce = grant.ceiling, grant.scarce
        self.others_spent, self.others_taken = grant.others_spent, grant.others_taken
        self.fixed_limit, self.raised_limit = grant.fixed_limit, grant.raised_limit

    def plan_top_up(self) -> None:
        """Report again when half the headroom is gone, so that the next call needn't wait."""
        gone = self.spent + self.kept
        if self.rule.holds_money:
            headroom = self.ceiling - gone - max(self.peak, self.last_hold)
            self.report_above = gone + max(0, headroom // 2)
        else:  # the nearer the limit, the sooner other processes have to hear of its spend
            unspent = self.unspent(self.limit)
            self.report_above = gone + unspent // NEAR_CALLS if unspent > 0 else MAX_AMOUNT

    def is_over(self, now: float) -> bool:
        # Both clocks: the monotonic one stands still while a machine sleeps.
        return now >= self.valid_until or self.holder.epoch_seconds() >= self.valid_until_epoch

    def _last_until(self, valid_until: float) -> None:
        self.valid_until = valid_until
        self.valid_until_epoch = self.holder.epoch_seconds() + valid_until - self.holder.now()
