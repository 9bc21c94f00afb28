"""Limits that aren't billed amounts: kills, time, loops and branches. Under the guard's lock."""

from __future__ import annotations

from collections.abc import Hashable

from spendfuse.errors import BudgetExceeded
from spendfuse.guard import refusals
from spendfuse.guard.plans import Claim
from spendfuse.guard.scope import Tally
from spendfuse.guard.tickets import Ticket
from spendfuse.rules.measures import Measure


def check_latches(ticket: Ticket) -> None:
    """Raise what has stopped the run for good, if anything has."""
    run = ticket.run
    for kill in ticket.plan.kills:
        if run.latch is None and kill.hits(ticket.labels, run.id):
            run.latch = refusals.killed(kill)
    if run.latch is not None:
        raise run.latch.copy()
    for budget in ticket.budgets:
        if budget.latch is not None:
            raise budget.latch.copy()


def start_clock(ticket: Ticket, now: float) -> None:
    """Give the ticket the earliest deadline of its run and budgets, and raise if it has passed."""
    for terms, tally in ticket.terms():
        for claim in terms.counts.get("seconds", ()):
            # A stage's time, or another label's, counts from when the run first comes to it.
            started = tally.counted.setdefault(claim.slot, now) if claim.key else tally.started
            _watch(ticket, claim, tally, "time", round((now - started) * 1000))
            if claim.holds:
                set_deadline(ticket, claim, tally, started)
    if now >= ticket.deadline:
        raise expire(ticket, now)


def set_deadline(ticket: Ticket, claim: Claim, tally: Tally, started: float) -> None:
    deadline = started + claim.limit / 1000
    if deadline < ticket.deadline:
        ticket.deadline, ticket.deadline_claim = deadline, (claim, tally)


def expire(ticket: Ticket, now: float) -> BudgetExceeded:
    """The refusal for a ticket whose deadline has passed."""
    assert ticket.deadline_claim is not None
    claim, tally = ticket.deadline_claim
    stop = refusals.out_of_time(claim, now - ticket.deadline)
    if claim.scope != "call" and not claim.key:  # one stage's deadline leaves the others theirs
        tally.latch = tally.latch or stop.copy()
    return stop


def count(ticket: Ticket, measure: Measure, name: str, subject: Hashable, member: Hashable) -> None:
    """Count `member` once toward `subject`: a step of a node, a branch of a fan-out, a tool's run.

    Raises if that is one too many.
    """
    fresh = []
    for terms, tally in ticket.terms():
        for claim in terms.counts.get(measure, ()):
            members = tally.counted.setdefault((claim.slot, subject), set())
            if member in members:
                continue
            if claim.holds and len(members) >= claim.limit:
                stop = refusals.too_many(claim, name, len(members) + 1)
                if stop.cause == "loop":
                    tally.latch = tally.latch or stop.copy()
                raise stop
            fresh.append((claim, tally, members))
    for claim, tally, members in fresh:
        members.add(member)
        _watch(ticket, claim, tally, "count", len(members))


def _watch(ticket: Ticket, claim: Claim, tally: Tally, kind: str, level: int) -> None:
    """Note the thresholds that the highest level so far has crossed, for the next call to tell."""
    if claim.thresholds:
        highest = tally.counted.get((claim.slot, kind), 0)
        ticket.run.crossed += claim.crossed(highest, level)
        tally.counted[claim.slot, kind] = max(highest, level)
