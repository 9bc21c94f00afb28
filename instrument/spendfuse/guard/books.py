"""Finds the account that a claim is about, wherever it is kept."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from datetime import UTC, datetime

from spendfuse.guard.accounts import Account
from spendfuse.guard.fleet import Fleet
from spendfuse.guard.plans import Claim
from spendfuse.guard.tickets import Ticket
from spendfuse.rules.windows import window_bounds

_FIRST_SWEEP = 1024


class Books:
    """Used under the guard's lock."""

    def __init__(self, epoch_seconds: Callable[[], float]) -> None:
        self._epoch_seconds = epoch_seconds
        self._process: dict[Hashable, Account] = {}
        self._sweep_at = _FIRST_SWEEP

    def charges(self, ticket: Ticket, fleet: Fleet | None) -> list[tuple[Claim, Account]]:
        """Each claim on the ticket, with its account of the current window."""
        charges = []
        for terms, tally in ticket.terms():
            for claim in terms.accounts:
                if claim.scope == "run":
                    account = self._local(tally.accounts, claim)
                elif claim.scope == "process":
                    account = self._local(self._process, claim)
                    if len(self._process) >= self._sweep_at:
                        self._sweep()
                elif claim.scope == "call":
                    account = Account(claim.rule, claim.key, claim.measure)
                else:
                    assert fleet is not None, "shared rules are turned away without a collector"
                    account = fleet.account(claim.rule, claim.key, claim.measure)
                charges.append((claim, account))
        return charges

    def _local(self, accounts: dict[Hashable, Account], claim: Claim) -> Account:
        account = accounts.get(claim.slot)
        if account is None or (account.resets_at is not None and self._over(account)):
            rule, resets_at = claim.rule, None
            if rule.window is not None:
                _, end = window_bounds(rule.window, rule.timezone, self._epoch_seconds())
                resets_at = datetime.fromtimestamp(end, UTC)
            account = accounts[claim.slot] = Account(rule, claim.key, claim.measure, resets_at)
        return account

    def _over(self, account: Account) -> bool:
        resets_at = account.resets_at
        return resets_at is not None and resets_at.timestamp() <= self._epoch_seconds()

    def _sweep(self) -> None:
        self._process = {slot: a for slot, a in self._process.items() if not self._over(a)}
        self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._process))
