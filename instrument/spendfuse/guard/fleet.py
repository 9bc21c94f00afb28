"""What the guard needs from a collector, and what it shows one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from spendfuse.guard.accounts import Account
from spendfuse.guard.calls import Call
from spendfuse.rules.measures import Measure
from spendfuse.rules.model import Key, Rule


class Need(NamedTuple):
    """What one call has to hold on one account. An amount of 0 only asks for fresh figures."""

    account: Account
    limit: int
    amount: int


class Waiter(Protocol):
    """A call in the guard's queue. Read and written under the guard's lock."""

    needs: Sequence[Need]  # on all its accounts, local ones too; the guard revises it
    waiting_since: float  # on the guard's monotonic clock
    answered: bool  # set by the fleet: a reply to a message that carried these needs was adopted

    @property
    def labels(self) -> Mapping[str, str]: ...


class Fleet(Protocol):
    """The guard's door to shared accounts and the ledger. Only `flush` and `close` block."""

    def account(self, rule: Rule, key: Key, measure: Measure) -> Account:
        """The shared account of the current window. Called under the guard's lock."""

    def ask(self) -> None:
        """A waiter needs the collector: read `Guard.waiters()`, ask, then `Guard.review()`.

        Called under the guard's lock.
        """

    def unreachable_seconds(self) -> float:
        """How long the collector has failed to answer; 0 while it does."""

    def sending(self, call: Call) -> None:
        """A request is about to leave, with `call.holds`. Called again for each SDK retry."""

    def finished(self, call: Call) -> None:
        """The call has ended and its accounts are settled, or it was refused."""

    def flush(self, timeout_seconds: float) -> bool:
        """Wait until the collector has every finished call."""

    def close(self) -> None:
        """Send what is left and return the credit."""
