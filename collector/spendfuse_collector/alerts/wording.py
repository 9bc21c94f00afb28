"""An event in plain words: what happened, and what Spendfuse did about it."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Literal, NamedTuple, assert_never
from zoneinfo import ZoneInfo

from spendfuse.rules.measures import Measure, format_amount
from spendfuse.rules.model import Key, Rule, RuleSet, format_key
from spendfuse.rules.wording import describe_rule
from spendfuse_collector.alerts import events
from spendfuse_collector.alerts.events import AccountEvent, Event
from spendfuse_collector.words import counted

Severity = Literal["critical", "warning", "info"]

_LONGEST_VALUE = 60
_LONGEST_REASON = 500

_CAUSES = {
    "exhausted": "The limit was spent.",
    "too_large": "The call was larger than the limit has room for.",
    "loop": "The run was going round in a loop.",
    "deadline": "The time limit passed.",
    "busy": "The budget was held by other calls for longer than the call could wait. "
    "A rule that limits output_tokens keeps holds small.",
    "offline": "The program could not reach the collector, and had used up its credit.",
    "unlabelled": "The call lacked a label that the rules require.",
}


class Story(NamedTuple):
    severity: Severity
    title: str
    text: str


class Clock:
    """Says times as the owner of a rule would: in its zone, with a date only where needed."""

    def __init__(self, rules: RuleSet, rule: str | None, now: datetime) -> None:
        found = rule_named(rules, rule)
        self._zone = ZoneInfo(found.timezone if found else rules.timezone)
        self.now = now

    def time(self, moment: datetime) -> str:
        local = moment.astimezone(self._zone)
        if abs((moment - self.now).total_seconds()) < 86_400:
            return f"{local:%H:%M %Z}"
        return f"{local:%a} {local.day} {local:%b, %H:%M %Z}"

    def time_ahead(self, moment: datetime) -> str:
        return f"{self.time(moment)} (in {rough_duration((moment - self.now).total_seconds())})"


def rule_named(rules: RuleSet, name: str | None) -> Rule | None:
    return next((rule for rule in rules.rules if rule.name == name), None)


def tell(event: Event, rules: RuleSet, now: datetime) -> Story:
    clock = Clock(rules, event.rule, now)
    match event:
        case events.ThresholdCrossed():
            return _threshold(event, rule_named(rules, event.rule), clock)
        case events.Forecast():
            return _forecast(event, clock)
        case events.Spike():
            return _spike(event)
        case events.CallsStopped() | events.LocalThresholdCrossed():
            return _tally(event, rules, clock)
        case events.UnpricedModel():
            return _unpriced(event, clock)
        case events.KillStarted() | events.KillLifted():
            return _kill(event, clock)
        case events.LimitRaised():
            before, after = (amount(event.measure, n) for n in (event.previous_limit, event.limit))
            until = f" until {clock.time(event.resets_at)}" if event.resets_at else ""
            text = f"From {before} to {after}{until}. {_attribution(event.origin, event.reason)}"
            return Story("info", f"{account_name(event)} was raised", text)
        case events.CreditStuck():
            return _stuck(event, clock)
        case events.Digest():
            return _digest(event)
        case events.Trial():
            text = f"Alerts for the receiver {event.receiver} will arrive here. Nothing is wrong."
            return Story("info", "This is a test of Spendfuse's alerts", text)
        case _:
            assert_never(event)


def one_line(text: str, longest: int = _LONGEST_VALUE) -> str:
    """Someone else's text, made unable to start a line of its own or to crowd out ours."""
    printable = "".join(char if char.isprintable() else " " for char in text[: longest + 1])
    return printable if len(printable) <= longest else f"{printable[: longest - 1]}…"


def key_name(key: Key) -> str:
    if len(key) == 1 and not key[0][1]:
        return f"{key[0][0]}=(none)"
    return format_key(tuple((label, one_line(value)) for label, value in key))


def account_name(event: AccountEvent) -> str:
    return f"{event.rule} ({key_name(event.key)})" if event.key else event.rule


def match_name(match: Mapping[str, tuple[str, ...]]) -> str:
    key = tuple((label, "|".join(globs)) for label, globs in match.items())
    return key_name(key) or "everything"


def amount(measure: Measure, figure: int) -> str:
    noun = "" if measure == "usd" else f" {measure.replace('_', ' ')}"
    return format_amount(measure, figure) + noun


def spent_of_limit(event: AccountEvent) -> str:
    return f"{format_amount(event.measure, event.spent)} of {amount(event.measure, event.limit)}"


def rough_duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 60:
        return f"{max(round(seconds), 1)} s"
    if minutes < 90:
        return f"{minutes} min"
    return f"{round(minutes / 60)} h" if minutes < 48 * 60 else f"{round(minutes / 1440)} days"


def _threshold(event: events.ThresholdCrossed, rule: Rule | None, clock: Clock) -> Story:
    reached = f"reached {event.percent:g}%"
    if event.key:
        title = f"{key_name(event.key)} {reached} of {event.rule}"
    else:
        title = f"{event.rule} {reached} of its limit"
    text = f"{spent_of_limit(event)} spent. {threshold_effect(event, rule, clock)}"
    return Story("critical" if event.percent >= 100 else "warning", title, text)


def threshold_effect(event: events.ThresholdCrossed, rule: Rule | None, clock: Clock) -> str:
    if event.resets_at and event.resets_at <= clock.now:
        return f"That window ended at {clock.time(event.resets_at)}."
    if event.action == "alert":
        return "Spending goes on: this rule only alerts."
    effect = _effect(event.action, rule)
    if event.percent < 100:
        return f"Nothing is stopped yet. At the limit, calls will be {effect}."
    until = clock.time_ahead(event.resets_at) if event.resets_at else "the limit is raised"
    return f"Calls are being {effect} until {until}."


def _effect(action: str, rule: Rule | None) -> str:
    if action == "downgrade":
        swaps = ", ".join(f"{old} to {new}" for old, new in rule.to.items()) if rule else ""
        return f"downgraded ({swaps})" if swaps else "downgraded"
    return {"wait": "made to wait", "kill": "killed", "trim": "trimmed"}.get(action, "refused")


def _forecast(event: events.Forecast, clock: Clock) -> Story:
    assert event.resets_at is not None
    ahead = rough_duration((event.runs_out_at - clock.now).total_seconds())
    text = (
        f"{spent_of_limit(event)} spent, and on course for "
        f"{amount(event.measure, event.projected)} by {clock.time(event.resets_at)}. "
        "Nothing is stopped yet."
    )
    return Story("warning", f"{account_name(event)} will run out in about {ahead}", text)


def _spike(event: events.Spike) -> Story:
    title = (
        f"{account_name(event)} is spending at {event.recent / event.usual:,.0f}x its usual pace"
    )
    text = (
        f"{amount(event.measure, event.recent)} within {rough_duration(event.span_seconds)}, "
        f"where up to {amount(event.measure, event.usual)} is usual. Nothing is stopped yet."
    )
    return Story("warning", title, text)


def _tally(
    event: events.CallsStopped | events.LocalThresholdCrossed, rules: RuleSet, clock: Clock
) -> Story:
    rule, found = one_line(event.rule or "A rule", 100), rule_named(rules, event.rule)
    since = f" since {clock.time(event.since)}" if event.repeated else ""
    if isinstance(event, events.LocalThresholdCrossed):
        title = f"{rule} reached {event.percent:g}% of its {one_line(event.measure)} limit"
        if event.repeated or event.calls > 1:
            title += f" {counted(event.calls, 'more time' if event.repeated else 'time')}{since}"
        text = f"Each {found.scope} is counted by itself. " if found else ""
        action = found.action if found else "alert"
        if action == "alert":
            return Story("warning", title, f"{text}Nothing was stopped: this rule only alerts.")
        return Story("warning", title, f"{text}At the limit, calls are {_effect(action, found)}.")
    calls = counted(event.calls, "more call" if event.repeated else "call")
    cause = _CAUSES.get(event.cause, f"Cause: {one_line(event.cause)}.")
    tenant = event.latest_labels.get("tenant", "")
    if is_one_tenants := event.tenants.get(tenant) == event.calls:
        calls += f" of {key_name((('tenant', tenant),))}"
    if found and (is_one_tenants or event.calls == 1):
        limit = found.limits_for(event.latest_labels)
        found = found.model_copy(update={"limit": limit, "overrides": ()})
    if found:
        cause += f" The rule: {describe_rule(found, rules)[0]}"
        cause += " Overrides apply." * bool(found.overrides)
    severity: Severity = "critical" if event.cause in ("offline", "busy") else "warning"
    return Story(severity, f"{rule} stopped {calls}{since}", cause)


def _unpriced(event: events.UnpricedModel, clock: Clock) -> Story:
    model = one_line(event.model) or "an unnamed model"
    calls = counted(event.calls, "call") + (f" since {clock.time(event.since)}" * event.repeated)
    cure = f"Add it to the rules file: prices: {{{model}: {{input: …, output: …}}}}"
    if event.refused:
        text = f"{one_line(event.rule or 'A rule', 100)} refused {calls}. {cure}"
        return Story("critical", f"Calls to {model} are refused: it has no price", text)
    text = f"The cost of {calls} is missing from reports and budgets. {cure}"
    return Story("warning", f"No price is known for {model}", text)


def _kill(event: events.KillStarted | events.KillLifted, clock: Clock) -> Story:
    target = match_name(event.match)
    if isinstance(event, events.KillStarted):
        until = clock.time(event.expires_at) if event.expires_at else "someone resumes them"
        text = f"Model calls are cut and refused until {until}."
        attribution = _attribution(event.origin, event.reason)
        if event.rule:  # the reason names it
            attribution = f"The rule {one_line(event.reason, _LONGEST_REASON)}."
        return Story("critical", f"Killed: {target}", f"{text} {attribution}")
    why = f"The kill ended: {event.reason}."
    attribution = why if event.expired else _attribution(event.origin, event.reason)
    text = "This kill no longer stops calls."
    if event.rule and not event.expired:
        text += f" The limit of {event.rule} still does, until it resets or is raised."
    return Story("info", f"Resumed: {target}", f"{text} {attribution}")


def _attribution(origin: str, reason: str) -> str:
    by = f"By {one_line(origin, 120)}"
    return f"{by}: {one_line(reason, _LONGEST_REASON)}" if reason else f"{by}."


def _stuck(event: events.CreditStuck, clock: Clock) -> Story:
    title = f"{account_name(event)} has {amount(event.measure, event.held)} held by a lost process"
    text = (
        f"{one_line(event.holder)} has been silent since {clock.time(event.silent_since)}. It may "
        f"have spent that credit, so no other call can use it. {spent_of_limit(event)} is known "
        "to be spent. If the process is gone for good, free the credit with spendfuse release."
    )
    return Story("warning", title, text)


def _digest(event: events.Digest) -> Story:
    cost, before = event.cost_nano_usd, event.previous_cost_nano_usd
    day = f"{event.day:%A} {event.day.day} {event.day:%B}"
    text = f"{counted(event.calls, 'call')}, {event.refused:,} refused"
    text += f", {event.unpriced:,} with no price." if event.unpriced else "."
    text += f" The day before: {amount('usd', before)}."
    text += f" {event.day:%B} in all: {amount('usd', event.month_cost_nano_usd)}."
    if event.alerts:
        text += f" There {'was' if event.alerts == 1 else 'were'} {counted(event.alerts, 'alert')}."
    if event.undelivered:
        text += f" Deliveries that failed: {event.undelivered:,}."
    return Story("info", f"{amount('usd', cost)} spent on {day}", text)
