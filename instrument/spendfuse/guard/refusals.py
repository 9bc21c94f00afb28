"""Refusals, in words: what happened, to which rule and account, and what to do."""

from __future__ import annotations

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from spendfuse.errors import BudgetExceeded, Cause, Killed
from spendfuse.guard.accounts import Account, Standing
from spendfuse.guard.plans import Claim
from spendfuse.rules.measures import Measure, format_amount, format_duration, public_amount
from spendfuse.rules.model import format_key
from spendfuse.wire.kills import Kill

SMALLER_HOLDS = (
    "A call holds the price of its longest possible reply; to hold less, set max_tokens or add a "
    "rule with `per: call` and `limit: {output_tokens: 4000}`"
)


def no_room(claim: Claim, account: Account, need: int | None) -> BudgetExceeded:
    standing = account.standing(claim.limit)
    if need is not None and (claim.scope == "call" or need > standing.limit > 0):
        return too_large(claim, need, standing)
    needs = ""
    if need is not None and claim.measure != "calls":
        needs = f"; this call needs up to {_amount(claim.measure, need)}"
    text = f"{_spent(claim, standing)}{needs}{_resets(claim, standing.resets_at)}"
    return _refusal("exhausted", claim, standing, text)


def too_large(claim: Claim, size: int, standing: Standing | None = None) -> BudgetExceeded:
    standing = Standing(*(standing or (claim.limit, 0))[:2], None)
    text = (
        f"this call needs {_amount(claim.measure, size)}, "
        f"and the limit is {format_amount(claim.measure, standing.limit)}"
    )
    return _refusal("too_large", claim, standing, text)


def cut(claim: Claim, account: Account | None, output_tokens: int) -> BudgetExceeded:
    text = f"the reply was cut at {output_tokens:,} tokens"
    if account is None or claim.scope == "call":
        spent = account.spent if account else output_tokens
        text += f"; the limit is {_amount(claim.measure, claim.limit)} a call"
        return _refusal("too_large", claim, Standing(claim.limit, spent, None), text)
    standing = account.standing(claim.limit)
    text = f"{_spent(claim, standing)}; {text}{_resets(claim, standing.resets_at)}"
    return _refusal("exhausted", claim, standing, text)


def too_many(claim: Claim, subject: str, count: int) -> BudgetExceeded:
    text = {
        "tool_repeats": f"tool {subject} would run {count:,} times with the same arguments",
        "node_visits": f"node {subject} would run in {count:,} steps",
        "branches": f"{count:,} parallel branches would call a model",
    }[claim.measure]
    return _refusal(
        "exhausted" if claim.measure == "branches" else "loop",
        claim,
        Standing(claim.limit, count - 1, None),
        f"{text}; the limit is {claim.limit:,}",
    )


def out_of_time(claim: Claim, overdue_seconds: float) -> BudgetExceeded:
    standing = Standing(claim.limit, claim.limit + round(overdue_seconds * 1000), None)
    text = f"the time limit of {format_amount('seconds', claim.limit)} has passed"
    return _refusal("deadline", claim, standing, text)


def busy(claim: Claim, account: Account, *, waits_on_itself: bool) -> BudgetExceeded:
    standing = account.standing(claim.limit)
    why = (
        "a call that can't end until this one does"
        if waits_on_itself
        else f"other calls, and nothing moved in {format_duration(claim.rule.max_wait_seconds)}"
    )
    text = f"{_spent(claim, standing)}; the rest is held by {why}. {SMALLER_HOLDS}"
    return _refusal("busy", claim, standing._replace(resets_at=None), text)


def orphaned() -> BudgetExceeded:
    return BudgetExceeded("the stream was closed: its run had failed, and nobody read it", "busy")


def offline(claim: Claim, account: Account) -> BudgetExceeded:
    text = (
        "the collector can't be reached, and the credit in hand doesn't cover this call. "
        "With `offline: allow` on the rule, calls go on during an outage"
    )
    return _refusal("offline", claim, account.standing(claim.limit)._replace(resets_at=None), text)


def no_rules() -> BudgetExceeded:
    return BudgetExceeded(
        "the collector at SPENDFUSE_URL hasn't sent its rules, and none are known from before; "
        "run `spendfuse doctor`, or set SPENDFUSE_OFFLINE=allow to go on unguarded",
        "offline",
    )


def unpriced(claim: Claim, account: Account, model: str) -> BudgetExceeded:
    text = (
        f"{model} has no known price, so its cost can't be limited. Add it to the rules, in USD "
        f'per million tokens: `prices: {{"{model}": {{input: 2.50, output: 10}}}}`, '
        "or `{like: gpt-4o}`; both 0 for one that is free, or only calls other models"
    )
    return _refusal("unpriced", claim, account.standing(claim.limit)._replace(resets_at=None), text)


def unlabelled(label: str, values: tuple[str, ...]) -> BudgetExceeded:
    wanted = "" if values == ("*",) else f" that matches {' or '.join(values)}"
    return BudgetExceeded(
        f"require: this call has no `{label}` label{wanted}; "
        f"set it in the run's metadata, or with spendfuse.labels({label}=...)",
        "unlabelled",
        rule="require",
    )


def killed(kill: Kill) -> Killed:
    until = f" until {kill.expires_at:%Y-%m-%d %H:%M %Z}" if kill.expires_at else ""
    return Killed(
        f"model calls are stopped by the kill switch{until} (kill {kill.id})",
        retry_at=kill.expires_at,
        id=kill.id,
        match=match_as_typed(kill),
        reason=kill.reason,
    )


def match_as_typed(kill: Kill) -> dict[str, str | list[str]]:
    return {
        label: values[0] if len(values) == 1 else list(values)
        for label, values in kill.match.items()
    }


def account_name(claim: Claim) -> str:
    key = format_key(claim.key)
    return f"{claim.rule.name} ({key})" if key else claim.rule.name


def _refusal(cause: Cause, claim: Claim, standing: Standing, text: str) -> BudgetExceeded:
    return BudgetExceeded(
        f"{account_name(claim)}: {text}",
        cause,
        rule=claim.rule.name,
        key=dict(claim.key),
        measure=claim.measure,
        limit=public_amount(claim.measure, standing.limit),
        spent=public_amount(claim.measure, standing.spent),
        retry_at=standing.resets_at,
    )


def _amount(measure: Measure, amount: int) -> str:
    noun = "" if measure in ("usd", "seconds") else " " + measure.replace("_", " ")
    return format_amount(measure, amount) + (noun.removesuffix("s") if amount == 1 else noun)


def _spent(claim: Claim, standing: Standing) -> str:
    spent = format_amount(claim.measure, standing.spent)
    return f"{spent} of {_amount(claim.measure, standing.limit)} spent"


def _resets(claim: Claim, resets_at: datetime | None) -> str:
    if resets_at is None:
        return ""
    local = resets_at.astimezone(ZoneInfo(claim.rule.timezone))
    soon = resets_at - datetime.now(local.tzinfo) <= timedelta(days=1)
    return f"; resets at {local:%H:%M %Z}" if soon else f"; resets on {local:%d %b at %H:%M %Z}"
