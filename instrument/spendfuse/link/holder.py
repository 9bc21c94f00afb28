"""A process's side of the lease protocol. No threads and no I/O: the link supplies both."""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from spendfuse.guard.fleet import Need, Waiter
from spendfuse.link.asks import Queue, leased
from spendfuse.link.lease import HEADROOM_SECONDS, Lease
from spendfuse.rules.measures import Measure
from spendfuse.rules.model import Key, Rule
from spendfuse.wire.leases import (
    HEARTBEAT_SECONDS,
    MAX_LEASES_PER_MESSAGE,
    Message,
    Recalls,
    Reply,
    account_tag,
)

MAX_LEASES = 5_000  # beyond these, the longest unused are returned
IDLE_SECONDS = 3600.0
_RETURNS_PER_MESSAGE = 128
_UNKNOWN_RETRY_SECONDS = 0.5


class _Sent(NamedTuple):
    """The message that awaits its reply."""

    at: float
    leases: dict[int, Lease]
    closing: set[int]
    dropped_calls: int


class Holder:
    """All the leases of one process. All use is under the guard's lock.

    The driver calls `message`, sends it, and then calls `receive` or `fail`.
    """

    def __init__(
        self,
        holder_id: str,
        *,
        now: Callable[[], float],
        epoch_seconds: Callable[[], float],
        waiters: Callable[[], Sequence[Waiter]],
        review: Callable[[], None],
        wake: Callable[[], None],
        on_kept: Callable[[int, int], None],
        offline: str = "block",
    ) -> None:
        self.id = holder_id
        self.now = now
        self.epoch_seconds = epoch_seconds
        self.on_kept = on_kept  # hears a lease's number and its new total of `kept`
        self.offline = offline  # for rules that don't say
        self.failing_since: float | None = None
        self.seq = 0
        self.in_use = False  # from then on it sends heartbeats, so that its loss is noticed
        self._waiters = waiters
        self._review = review
        self._wake = wake
        self._numbers = itertools.count(1)
        self._leases: OrderedDict[tuple[str, Key, Measure], Lease] = OrderedDict()
        self._by_number: dict[int, Lease] = {}
        self._changed: dict[int, Lease] = {}
        self._returns: dict[int, Lease] = {}  # retired; nobody waits for these, so they go in bulk
        self._sent: _Sent | None = None
        self._asked: dict[Waiter, tuple[Need, ...]] = {}  # in the latest message
        self._heard_at, self._swept_at = -math.inf, now()
        self._told_dropped_calls = 0

    def account(self, rule: Rule, key: Key, measure: Measure) -> Lease:
        """The lease of the current window. A new one has no credit yet."""
        name, now = (rule.name, key, measure), self.now()
        old = self._leases.get(name)
        if old is not None:
            if old.rule is not rule and old.tag == account_tag(rule, measure):
                old.rule = rule
            if old.rule is rule and not old.is_over(now):
                old.used_at = now
                self._leases.move_to_end(name)
                return old
            self._retire(old)
        lease = Lease(self, next(self._numbers), rule, key, measure)
        lease.fixed_limit = old.fixed_limit if old else None
        if len(self._leases) >= MAX_LEASES:
            self._make_room()
        self._leases[name] = self._by_number[lease.number] = lease
        return lease

    def report_soon(self, lease: Lease) -> None:
        if lease.number not in self._changed:
            self._changed[lease.number] = lease
            self._wake()

    def recall(self, recalls: Recalls) -> None:
        for holder_id, number, seq in recalls:
            lease = self._by_number.get(number) if holder_id == self.id else None
            # The reply to a later report says all that the recall does.
            if lease is not None and lease.sent_seq <= seq:
                lease.scarce = True
                self.report_soon(lease)

    def message(self, dropped_calls: int = 0) -> Message | None:
        """What there is to tell the collector now, if anything. It replaces any unanswered."""
        now = self.now()
        self._unsend()
        swept = now - self._swept_at >= HEARTBEAT_SECONDS / 2
        if swept:
            self._sweep(now)
        if any(_is_over(lease, now) for w in self._waiters() for lease, _ in leased(w.needs)):
            self._review()
        queue = Queue(self._waiters())
        if queue.provided_for:
            for waiter in queue.provided_for:
                waiter.answered = True
            self._review()
            queue = Queue(self._waiters())
        if not (
            queue.is_due(self._asked, now)
            or self._changed
            or len(self._returns) >= (1 if swept else _RETURNS_PER_MESSAGE)
            or self.failing_since is not None
            or dropped_calls != self._told_dropped_calls
            or (self.in_use and now - self._heard_at >= HEARTBEAT_SECONDS)
        ):
            return None

        leases = dict(queue.leases)
        for source in (self._changed, self._returns):
            leases.update(itertools.islice(source.items(), MAX_LEASES_PER_MESSAGE - len(leases)))
        for number in leases:
            self._changed.pop(number, None)
            self._returns.pop(number, None)
        self.seq += 1
        reports = [lease.report(self.seq, now) for lease in leases.values()]
        closing = {report.number for report in reports if report.closing}
        self._sent = _Sent(now, leases, closing, dropped_calls)
        self._asked, asks = queue.needs(), queue.asks(now)
        return Message(
            holder=self.id,
            seq=self.seq,
            leases=reports,
            asks=asks,
            dropped_calls=dropped_calls,
        )

    def receive(self, reply: Reply) -> None:
        sent = self._sent
        if sent is None or reply.seq != self.seq:
            return
        self._sent, self._heard_at, self._told_dropped_calls = None, sent.at, sent.dropped_calls
        if self.failing_since is not None:
            self.failing_since = None
            self._retire_all(lease for lease in self._leases.values() if lease.blind)
        self._retire_all(sent.leases[number] for number in reply.ended)
        for number in sent.closing:
            self._forget(number)

        granted = []
        for grant in reply.grants:
            lease = sent.leases[grant.number]
            if lease.blind:
                self._retire(lease)
            elif not lease.retired:
                lease.adopt(grant, sent.at)
                granted.append(lease)
        for lease in sent.leases.values():
            if lease.heard_at != sent.at:  # the collector has other rules, for the moment
                lease.retry_at = sent.at + _UNKNOWN_RETRY_SECONDS
        for waiter, needs in self._asked.items():
            if tuple(waiter.needs) == needs and all(
                lease.heard_at == sent.at or lease.number not in sent.leases
                for lease, _ in leased(needs)
            ):
                waiter.answered = True
        self._review()
        for lease in granted:
            lease.plan_top_up()
            if lease.scarce and lease.ceiling > lease.used:
                self.report_soon(lease)

    def fail(self) -> None:
        """The latest message got no answer."""
        if self.failing_since is None:
            self.failing_since = self._sent.at if self._sent else self.now()
        self._unsend()
        self.answer_offline()

    def answer_offline(self) -> None:
        """With no collector, a call whose rules allow it is judged by what was last known."""
        for waiter in self._waiters():
            if not waiter.answered:
                waiter.answered = all(
                    lease.goes_on_offline() or 0 < need.amount <= lease.free(need.limit)
                    for lease, need in leased(waiter.needs)
                )
        self._review()

    def stop(self) -> dict[int, int]:
        """Give up all credit, for good. Returns what each lease still keeps or holds."""
        unsettled = {n: lease.kept + lease.held for n, lease in self._by_number.items()}
        self._retire_all(self._leases.values())
        self._sent = None
        return unsettled

    def _unsend(self) -> None:
        if self._sent is not None:
            for number, lease in self._sent.leases.items():
                if number in self._by_number:
                    self._changed[number] = lease
            self._sent = None

    def _sweep(self, now: float) -> None:
        """Return what has ended or lies idle, and shrink the headroom of what has slowed."""
        self._swept_at = now
        for lease in list(self._leases.values()):
            idle_seconds = now - lease.used_at
            if lease.is_over(now) or (idle_seconds > IDLE_SECONDS and not lease.held):
                self._retire(lease)
                continue
            lease.peak = max(lease.held, lease.peak // 2)
            spare = lease.ceiling - lease.used
            if spare > 2 * lease.last_hold and now - lease.reported_at > HEADROOM_SECONDS:
                self._changed[lease.number] = lease

    def _make_room(self) -> None:
        """Return the longest unused leases; two for each new one, to catch up after a crowd."""
        for name, lease in list(itertools.islice(self._leases.items(), 2)):
            if lease.held or any(n.account is lease for w in self._waiters() for n in w.needs):
                self._leases.move_to_end(name)
            elif len(self._leases) >= MAX_LEASES:
                self._retire(lease)

    def _retire_all(self, leases: Iterable[Lease]) -> None:
        for lease in list(leases):
            self._retire(lease)

    def _retire(self, lease: Lease) -> None:
        """End a lease's credit at once; it is closed when its last call has settled."""
        if lease.retired:
            return
        lease.retired = True
        lease.ceiling = min(lease.ceiling, lease.used)
        del self._leases[lease.rule.name, lease.key, lease.measure]
        # Past the bound, in a long outage, it is left for the farewell to return.
        if not lease.sent_seq or len(self._returns) + len(self._changed) >= 2 * MAX_LEASES:
            self._forget(lease.number)
            return
        self._returns[lease.number] = lease
        if len(self._returns) == _RETURNS_PER_MESSAGE:
            self._wake()

    def _forget(self, number: int) -> None:
        for leases in (self._by_number, self._changed, self._returns):
            leases.pop(number, None)


def _is_over(lease: Lease, now: float) -> bool:
    return lease.retired or lease.is_over(now)
