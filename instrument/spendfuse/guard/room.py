"""What is left: for questions, for downgrades, and for streams that outrun their limit."""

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


def next_stand_in(
    guard: Guard, ticket: Ticket, model: str, tried: set[str]
) -> tuple[Claim, str] | None:
    """Where a `downgrade` rule that is spent, as last heard, sends a call to this model.

    The model joins `tried`, so that a chain of stand-ins ends where it would turn back.
    """
    tried.add(model)
    with guard.lock:
        for claim, account in guard.charges(ticket):
            if (stand_in := claim.rule.to.get(model)) and account.unspent(claim.limit) <= 0:
                return None if stand_in in tried else (claim, stand_in)
    return None


def extend_hold(guard: Guard, ticket: Ticket) -> bool:
    """Hold more for a stream that has passed the program's own limit. False if nothing is free."""
    if ticket.limited_by is not None or ticket.bound is None or ticket.demand is None:
        return False
    bound, before = ticket.bound, ticket.output_limit
    with guard.lock:
        limit = 2 * before
        for cap in ticket.plan.per_call.get("output_tokens", ())[:1]:
            if cap.limit // ticket.demand.replies < limit:
                limit, ticket.limited_by = cap.limit // ticket.demand.replies, cap
        for claim, account, held in ticket.holds:
            # A stream can't stop to ask for credit, so a lease goes by what was last heard.
            room = account.unspent(claim.limit) - account.held + held
            if claim.holds and (affordable := bound.affordable(claim.index, room)) < limit:
                limit, ticket.limited_by, ticket.limited_on = affordable, claim, account
        if limit <= before:
            return False
        amounts, holds = bound.amounts(limit), []
        for claim, account, held in ticket.holds:
            more = max(amounts[claim.index] - held, 0) if claim.holds else 0
            account.hold(more)
            holds.append((claim, account, held + more))
        ticket.holds, ticket.output_limit = holds, limit
        return True
