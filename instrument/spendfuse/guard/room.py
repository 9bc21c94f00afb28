"""Questions about what is left, which hold nothing."""

from __future__ import annotations

import contextlib
import math

from spendfuse.errors import BudgetExceeded
from spendfuse.guard import runaways
from spendfuse.guard.guard import Guard
from spendfuse.guard.plans import Claim
from spendfuse.guard.tickets import Ticket
from spendfuse.rules.measures import Measure


def room_left(guard: Guard, ticket: Ticket) -> dict[Measure, int]:
    """The tightest room by measure, among the limits that stop calls."""
    room: dict[Measure, int] = {}
    with guard.lock:
        for claim, account in guard.charges(ticket):
            if claim.rule.holds_money and claim.scope != "call":
                unspent = max(account.unspent(claim.limit), 0)
                room[claim.measure] = min(unspent, room.get(claim.measure, unspent))
        now = guard.clock.monotonic()
        with contextlib.suppress(BudgetExceeded):
            runaways.start_clock(ticket, now)
    if ticket.deadline < math.inf:
        room["seconds"] = max(round((ticket.deadline - now) * 1000), 0)
    return room


def spent_downgrades(guard: Guard, ticket: Ticket) -> list[Claim]:
    """The `downgrade` rules whose limits are spent, as last heard."""
    with guard.lock:
        return [
            claim
            for claim, account in guard.charges(ticket)
            if claim.rule.action == "downgrade" and account.unspent(claim.limit) <= 0
        ]
