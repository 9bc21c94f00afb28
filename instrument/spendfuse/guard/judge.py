"""Whether a call fits its accounts: whole, shortened, later or not at all."""

from __future__ import annotations

from collections.abc import Container, Sequence

from spendfuse.guard import refusals
from spendfuse.guard.accounts import Account
from spendfuse.guard.calls import Amounts
from spendfuse.guard.demand import LEAST_OUTPUT_TOKENS, Bound, Demand
from spendfuse.guard.fleet import Need
from spendfuse.guard.plans import Claim
from spendfuse.guard.tickets import Ticket

Charges = Sequence[tuple[Claim, Account]]


def check_size(ticket: Ticket, demand: Demand) -> None:
    """Apply the `call` rules that need no account. Raises BudgetExceeded."""
    per_call = ticket.plan.per_call
    for claim in per_call.get("messages", ()):
        if demand.messages > claim.limit:
            raise refusals.too_large(claim, demand.messages)
    for claim in per_call.get("input_tokens", ()):
        if demand.size.quick_bound > claim.limit and demand.size.estimate() > claim.limit:
            raise refusals.too_large(claim, demand.size.estimate())
    for claim in per_call.get("output_tokens", ()):
        if demand.output_tokens and claim.limit < demand.least_output_tokens * demand.replies:
            raise refusals.too_large(claim, demand.least_output_tokens * demand.replies)


def judge(
    ticket: Ticket, demand: Demand, charges: Charges, taken: Container[Account], now: float
) -> Amounts | None:
    """What the call may hold now, or None with `ticket.short` set. Raises BudgetExceeded.

    `taken` has the accounts on which an earlier call is waiting; `now` is in epoch seconds.
    """
    if not ticket.retrying:
        ticket.output_limit, ticket.limited_by, ticket.limited_on = demand.output_tokens, None, None
        caps = ticket.plan.per_call.get("output_tokens")
        if caps and caps[0].limit < demand.output_tokens * demand.replies:
            ticket.output_limit, ticket.limited_by = caps[0].limit // demand.replies, caps[0]

    bound = ticket.bound = Bound(demand, demand.size.quick_bound)
    amounts = bound.amounts(ticket.output_limit)
    fits = True
    for claim, account in charges:
        if claim.holds:
            if not bound.priced and claim.measure == "usd":
                raise refusals.unpriced(claim, account, ticket.labels.get("model", "the model"))
            if account.free(claim.limit) < amounts[claim.index] or account in taken:
                fits = False
    if fits:
        return amounts

    bound = Bound(demand, demand.size.tight_bound())
    holding = [(claim, account) for claim, account in charges if claim.holds]
    _shorten(ticket, demand, bound, holding, now)
    amounts = bound.amounts(ticket.output_limit)
    ticket.needs = [Need(account, claim.limit, amounts[claim.index]) for claim, account in holding]
    ticket.short = [
        (claim, account)
        for claim, account in holding
        if account.free(claim.limit) < amounts[claim.index] or account in taken
    ]
    return None if ticket.short else amounts


def judge_question(ticket: Ticket, charges: Charges, least: Amounts, now: float) -> bool:
    """Whether even the `least` call would find room; False while the collector must be asked."""
    if ticket.only_stale:
        unsure = [(c, a) for c, a in charges if c.rule.action == "downgrade" and a.stale()]
    else:
        unsure = []
        for claim, account in charges:
            # Until a price is known, the last twentieth of a small limit counts as none.
            need = least[claim.index] or max(1, min(claim.limit // 20, 3_000_000))
            if not claim.rule.holds_money or account.free(claim.limit) >= need:
                continue
            if account.shared and not ticket.answered:
                unsure.append((claim, account))
            elif account.unspent(claim.limit) < need and not waits_for_window(claim, account, now):
                raise refusals.no_room(claim, account, None)
    ticket.short = () if ticket.answered else unsure
    ticket.needs = [Need(account, claim.limit, 0) for claim, account in ticket.short]
    return not ticket.short


def waits_for_window(claim: Claim, account: Account, now: float) -> bool:
    """Whether the rule is a `wait` rule whose next window is within `max_wait`."""
    if claim.rule.action != "wait":
        return False
    resets_at = account.standing(claim.limit).resets_at
    return resets_at is not None and resets_at.timestamp() - now <= claim.rule.max_wait_seconds


def _shorten(ticket: Ticket, demand: Demand, bound: Bound, holding: Charges, now: float) -> None:
    """Lower the output limit to what is unspent on every account."""
    wanted = ticket.output_limit
    least = wanted
    if not ticket.retrying:
        least = min(wanted, max(LEAST_OUTPUT_TOKENS, demand.least_output_tokens))
    whole = bound.amounts(wanted)
    for claim, account in holding:
        if account.free(claim.limit) >= whole[claim.index]:
            continue
        if account.shared and not ticket.answered:
            continue  # a limit may have been raised, or a window begun, since we last heard
        room = account.unspent(claim.limit)
        affordable = bound.affordable(claim.index, room)
        if affordable < wanted and waits_for_window(claim, account, now):
            # Wait if the next window would serve the call whole, or this one can't serve it.
            in_next = bound.affordable(claim.index, account.standing(claim.limit).limit)
            if in_next >= wanted or in_next >= least > affordable:
                continue
        if affordable < least:
            raise refusals.no_room(claim, account, bound.amounts(least)[claim.index])
        if affordable < ticket.output_limit:
            ticket.output_limit, ticket.limited_by, ticket.limited_on = affordable, claim, account
