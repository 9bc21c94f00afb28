"""The collector's side of the lease protocol, as changes to rows in memory. No I/O.

An account's room is `limit - spent - held`: `spent` is the ledger's, and each lease holds
whatever of its ceiling the ledger hasn't been charged yet. No ceiling rises beyond that room.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from spendfuse.wire.leases import FOREVER, Ask, Bounds, Grant, Message, Reply, Report
from spendfuse_collector.store.accounts import AccountRow
from spendfuse_collector.store.leases import LeaseRow

QUEUE_SECONDS = 2.0  # a waiter that hasn't asked again for this long loses its place
MIN_SHARES = 8
RETRY_SECONDS = 0.01  # at first; longer as a wait goes on, and for each holder ahead
LONGEST_RETRY_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class Target:
    """The locked account that a report is about."""

    account: AccountRow
    window: Bounds
    highest_limit: int  # that the collector's own rules give any call


@dataclass(slots=True)
class Decision:
    reply: Reply
    changed: list[LeaseRow] = field(default_factory=list)
    recalled: bool = False


def decide(message: Message, targets: Mapping[int, Target], now: float) -> Decision:
    """Answer a holder's newest message. `targets` is by lease number."""
    decision = Decision(Reply(seq=message.seq))
    live: dict[int, tuple[Report, Target, LeaseRow]] = {}
    for report in message.leases:
        if (target := targets.get(report.number)) is None:
            continue
        row = _take_report(message, report, target.account, now)
        if row is not None:
            decision.changed.append(row)
        if row is None or row.closed or (target.window != FOREVER and now >= target.window[1]):
            decision.reply.ended.append(report.number)
        else:
            live[report.number] = report, target, row

    # Only now, with all that the holder has given back known.
    claims = {number: _Claim(*lease, now) for number, lease in live.items()}
    for ask in message.asks:
        _serve(ask, claims, now)
    for claim in claims.values():
        decision.reply.grants.append(claim.conclude())
        if claim.row.queued_amount:
            recalled = recall_spare_credit(claim.others, now)
            decision.changed += recalled
            decision.recalled |= bool(recalled)
    return decision


def recall_spare_credit(rows: Iterable[LeaseRow], now: float) -> list[LeaseRow]:
    """Mark the leases that may have credit that no call holds, and return them."""
    recalled = [
        row
        for row in rows
        if row.ceiling > max(row.spent, row.charged) + row.kept
        and not (row.closed or row.scarce or row.recalled or row.is_silent(now))
    ]
    for row in recalled:
        row.recalled = True
    return recalled


def close_for_good(row: LeaseRow, kept: int = 0) -> None:
    """End the lease of a holder that will spend no more, and whose calls the ledger has."""
    row.spent, row.kept = max(row.spent, row.charged), max(row.kept, kept)
    row.ceiling = row.spent + row.kept
    row.closed, row.recalled, row.queued_amount = True, False, 0


def _take_report(
    message: Message, report: Report, account: AccountRow, now: float
) -> LeaseRow | None:
    for row in account.leases:
        if row.number == report.number and row.holder == message.holder:
            break
    else:
        # A lease that was open and has no row has been settled, released or forgotten.
        if report.closing or report.window_start is not None:
            return None
        row = LeaseRow(account.id, message.holder, report.number)
        account.leases.append(row)
    row.seq, row.spent = message.seq, max(row.spent, report.spent)
    row.kept = max(row.kept, report.kept)
    row.ceiling = max(min(row.ceiling, report.ceiling), row.spent + row.kept + report.held)
    row.closed |= report.closing
    row.recalled, row.queued_amount = False, 0
    row.reported_at = row.heard_at = now
    return row


class _Claim:
    """One lease's standing against the others on its account, while a message is decided."""

    def __init__(self, report: Report, target: Target, row: LeaseRow, now: float) -> None:
        self.report, self.target, self.row, self.now = report, target, row, now
        self.others = [other for other in target.account.leases if other is not row]
        # The holder's own totals stand in for its part of the ledger.
        ledger = target.account.spent - row.charged - row.released
        self.others_taken = ledger + sum(other.held for other in self.others)
        self.others_spent = ledger + sum(other.gone(now) for other in self.others)
        self.queue = [
            (other.queued_since, other.queued_amount)
            for other in self.others
            if other.queued_amount and now - other.reported_at <= QUEUE_SECONDS
        ]
        self.level = report.spent + report.kept + report.held  # with the asks served so far
        self.headroom = report.headroom
        self.retry_seconds = LONGEST_RETRY_SECONDS

    def limit(self, rule_limit: int) -> int:
        return self.target.account.limit_given(min(rule_limit, self.target.highest_limit))

    def could_ever_fit(self, rule_limit: int, amount: int) -> bool:
        gone = self.others_spent + self.report.spent + self.report.kept
        return gone + amount <= self.limit(rule_limit)

    def fits(self, rule_limit: int, amount: int, since: float) -> bool:
        ahead = sum(queued for queued_since, queued in self.queue if queued_since <= since)
        return self.others_taken + ahead + self.level + amount <= self.limit(rule_limit)

    def enqueue(self, amount: int, since: float) -> None:
        if not self.row.queued_amount:
            self.row.queued_amount, self.row.queued_since = amount, since
            self.retry_seconds = self._pause_seconds(since)
        self.queue.append((since, amount))

    def _pause_seconds(self, since: float) -> float:
        ahead = sum(queued_since <= since for queued_since, _ in self.queue)
        if not ahead and self.others_taken == self.others_spent:
            return LONGEST_RETRY_SECONDS  # it waits for its own calls, and reports as each ends
        pause_seconds = min(max(RETRY_SECONDS, (self.now - since) / 20), 10 * RETRY_SECONDS)
        return min(pause_seconds * (1 + ahead), LONGEST_RETRY_SECONDS)

    def _spare(self, room: int) -> int:
        """Enough for its next calls, and headroom that would be little to lose with its holder."""
        report = self.report
        next_calls = max(0, report.spent + report.kept + report.peak - self.level)
        if next_calls > room // 2:
            return 0  # less would be of no use to it, and would have to be recalled
        holders = 1 + sum(not (row.closed or row.is_silent(self.now)) for row in self.others)
        share = (room - next_calls) // (2 * max(MIN_SHARES, holders))
        return next_calls + min(self.headroom, share)

    def conclude(self) -> Grant:
        report, row, account = self.report, self.row, self.target.account
        row.ceiling = max(row.ceiling, self.level)
        room = self.limit(report.limit) - self.others_taken - self.level
        row.scarce = bool(self.queue) or room < row.ceiling - self.level
        if not row.scarce:
            row.ceiling = max(row.ceiling, self.level + self._spare(room))
        window = self.target.window
        return Grant(
            number=row.number,
            window=window,
            valid_seconds=None if window == FOREVER else window[1] - self.now,
            ceiling=row.ceiling,
            others_spent=self.others_spent,
            others_taken=self.others_taken,
            fixed_limit=account.fixed_limit,
            raised_limit=account.raised_limit,
            scarce=row.scarce,
            retry_seconds=self.retry_seconds,
        )


def _serve(ask: Ask, claims: Mapping[int, _Claim], now: float) -> None:
    """Grant a call all that it needs or nothing: holding a part while waiting would deadlock."""
    if any(number not in claims for number, _, _ in ask.needs):
        return
    needs = [(claims[number], limit, amount) for number, limit, amount in ask.needs if amount]
    # A call that has to be shortened, refused or put off takes no place in any queue.
    if not all(claim.could_ever_fit(limit, amount) for claim, limit, amount in needs):
        return
    since = now - ask.age_seconds
    short = [
        (claim, amount) for claim, limit, amount in needs if not claim.fits(limit, amount, since)
    ]
    # It queues only where room is short, so as to hold up no call on its other accounts.
    for claim, amount in short:
        claim.enqueue(amount, since)
    for claim, _, amount in needs:
        if not short:
            claim.level += amount
            claim.headroom = max(claim.headroom, amount)
        if not claim.row.queued_amount:
            claim.retry_seconds = RETRY_SECONDS
