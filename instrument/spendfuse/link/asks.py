"""What a process's waiting calls have to ask of the collector."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from spendfuse.guard.fleet import Need, Waiter
from spendfuse.link.lease import Lease
from spendfuse.rules.measures import MAX_AMOUNT
from spendfuse.wire.leases import MAX_ASKS_PER_MESSAGE, MAX_LEASES_PER_MESSAGE, Ask

# Asking again for more of one account's queue than this would only lengthen the message.
MAX_ASKS_PER_LEASE = 32


class _Asking(NamedTuple):
    waiter: Waiter
    lacking: list[Lease]
    ready: bool  # else it also waits for a local account, and credit would lie idle with it


class Queue:
    """The waiters, oldest first, set against the credit in hand."""

    def __init__(self, waiters: Iterable[Waiter]) -> None:
        # Only those that fall short: a busy account is left alone while sessions come and go.
        self.leases: dict[int, Lease] = {}
        self.provided_for: list[Waiter] = []
        self._asking: list[_Asking] = []
        self._promised: Counter[Lease] = Counter()
        self._asks: Counter[Lease] = Counter()
        for waiter in waiters:
            if len(self._asking) == MAX_ASKS_PER_MESSAGE:
                break
            self._add(waiter)

    def _add(self, waiter: Waiter) -> None:
        needs = leased(waiter.needs)
        ready = all(
            need.account.shared or need.account.free(need.limit) >= need.amount
            for need in waiter.needs
        )
        lacking = [lease for lease, need in needs if self._lacks(lease, need, waiter)]
        if not lacking:
            if needs and (ready or not waiter.answered):
                self.provided_for.append(waiter)
            return
        crowded = any(self._asks[lease] >= MAX_ASKS_PER_LEASE for lease in lacking)
        if waiter.answered and (crowded or not ready):
            return
        if len(self.leases) + len(lacking) > MAX_LEASES_PER_MESSAGE:
            return
        self._asking.append(_Asking(waiter, lacking, ready))
        self._asks.update(lacking)
        self.leases.update((lease.number, lease) for lease in lacking)
        if ready:
            self._promised.update({lease: need.amount for lease, need in needs})

    def _lacks(self, lease: Lease, need: Need, waiter: Waiter) -> bool:
        if not need.amount:
            return not waiter.answered or lease.free(need.limit) < 0
        return lease.scarce or lease.free(need.limit) - self._promised[lease] < need.amount

    def is_due(self, asked: Mapping[Waiter, tuple[Need, ...]], now: float) -> bool:
        """Whether a need is new since `asked`, or the collector has said to ask again by now."""
        return any(
            asked.get(waiter) != tuple(waiter.needs)
            or all(now >= lease.retry_at for lease in lacking)
            for waiter, lacking, _ in self._asking
        )

    def needs(self) -> dict[Waiter, tuple[Need, ...]]:
        return {waiter: tuple(waiter.needs) for waiter, _, _ in self._asking}

    def asks(self, now: float) -> list[Ask]:
        return [
            Ask(
                age_seconds=max(0.0, now - waiter.waiting_since),
                needs=[
                    (lease.number, need.limit, min(need.amount, MAX_AMOUNT) if ready else 0)
                    for lease, need in leased(waiter.needs)
                    if lease.number in self.leases
                ],
            )
            for waiter, _, ready in self._asking
        ]


def leased(needs: Sequence[Need]) -> list[tuple[Lease, Need]]:
    return [(need.account, need) for need in needs if isinstance(need.account, Lease)]
