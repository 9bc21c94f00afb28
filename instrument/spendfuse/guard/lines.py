"""Waiting calls, in a line for each account that they are short on, first come first served."""

from __future__ import annotations

import bisect
import itertools
from operator import attrgetter

from spendfuse.guard.accounts import Account
from spendfuse.guard.tickets import Ticket

_number = attrgetter("number")


class Lines:
    """A call that waits on one account never holds up the calls that don't use that account."""

    def __init__(self) -> None:
        self.by_account: dict[Account, list[Ticket]] = {}
        self.waiting: dict[Ticket, list[Account]] = {}  # oldest first
        self._numbers = itertools.count(1)

    def ahead_of(self, ticket: Ticket, accounts: list[Account]) -> list[Account]:
        """Those of the accounts on which an earlier call waits.

        Not shared ones, whose order the collector keeps. It grants all of a call's credit or none,
        so a call that is stuck on its own tenant is short on the company's account too.
        """
        if ticket.jumps_queue:
            return []
        lines = self.by_account
        return [
            account
            for account in accounts
            if account in lines
            and not account.shared
            and (not ticket.number or lines[account][0].number < ticket.number)
        ]

    def place(self, ticket: Ticket, accounts: list[Account]) -> list[Account]:
        """Put it in just these accounts' lines. Returns the accounts whose lines it left."""
        before = self.waiting.get(ticket, [])
        if accounts:
            ticket.number = ticket.number or next(self._numbers)
            self.waiting[ticket] = accounts
        else:
            self.waiting.pop(ticket, None)
        left = [account for account in before if account not in accounts]
        for account in left:
            line = self.by_account[account]
            del line[bisect.bisect_left(line, ticket.number, key=_number)]
            if not line:
                del self.by_account[account]
        for account in accounts:
            if account not in before:
                bisect.insort(self.by_account.setdefault(account, []), ticket, key=_number)
        return left
