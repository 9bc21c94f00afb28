"""Rules said back in plain words."""

from collections.abc import Iterator, Mapping

from spendfuse.rules.alerting import Receiver
from spendfuse.rules.matching import Match
from spendfuse.rules.measures import Measure, format_amount, format_duration, public_amount
from spendfuse.rules.model import Rule, RuleSet
from spendfuse.rules.prices import Price
from spendfuse.rules.problems import listed

_NOUNS: dict[Measure, str] = {
    "tokens": "token{s}",
    "input_tokens": "input token{s}",
    "output_tokens": "output token{s}",
    "calls": "call{s}",
    "seconds": "of wall time",
    "messages": "message{s}",
    "retrieved_tokens": "retrieved token{s}",
    "tool_repeats": "run{s} of one tool with the same arguments",
    "node_visits": "visit{s} to one node",
    "branches": "parallel branch{es}",
}


def describe_rule(rule: Rule, rules: RuleSet) -> list[str]:
    """One sentence for each thing that the rule does."""
    sentences = [f"{_subject(rule)} may use {describe_limit(rule.limit)}{_period(rule)}."]
    if rule.match:
        sentences.append(f"Only calls where {describe_match(rule.match)} count.")
    sentences += [
        f"Where {describe_match(override.match)}: {describe_limit(override.limit)}."
        for override in rule.overrides
    ]
    sentences.append(f"At the limit, {_effect(rule)}.")
    if rule.offline == "allow" and rule.holds_money and not rule.is_local:
        sentences.append("With the collector unreachable, calls may use the last known room.")
    if occasions := list(_alert_occasions(rule)):
        names = rule.alert.to or tuple(rules.receivers)
        audience = f" {listed(names, 'and')}" if names else ""
        sentences.append(f"Alerts{audience} {'; '.join(occasions)}.")
    return sentences


def describe_settings(rules: RuleSet) -> Iterator[str]:
    """One sentence for each thing in the file that is not a rule."""
    if rules.require:
        yield f"A call is refused unless {describe_match(rules.require)}."
    for label, keys in rules.label_keys().items():
        if label in rules.labels:
            yield f"The label {label} is read from the metadata key {listed(keys)}."
    for name, receiver in rules.receivers.items():
        yield f"The receiver {name} is {_receiver(receiver, rules.timezone)}."
    for prefix, provider in rules.providers.items():
        yield f"Calls to {prefix} are billed by {provider}."
    for model, price in rules.prices.items():
        yield f"The model {model}: {', '.join(_price(price))}."
    if rules.public_url:
        yield f"Alerts link to {rules.public_url}."
    if "retention_seconds" in rules.model_fields_set:
        yield f"Single calls are kept for {format_duration(rules.retention_seconds)}."


def describe_limit(limit: Mapping[Measure, int]) -> str:
    return listed((describe_amount(measure, amount) for measure, amount in limit.items()), "and")


def describe_amount(measure: Measure, amount: int) -> str:
    """An exact amount with its noun: `$0.105`, `4,000 output tokens`."""
    if measure == "usd":
        return f"${public_amount(measure, amount):,f}"
    plural = amount != 1
    noun = _NOUNS[measure].format(s="s" * plural, es="es" * plural)
    return f"{format_amount(measure, amount)} {noun}"


def describe_match(match: Match) -> str:
    conditions = [
        f"{label} is {listed({'*': 'set', '': 'missing'}.get(glob, glob) for glob in globs)}"
        for label, globs in match.items()
    ]
    return " and ".join(conditions) or "anything goes"


def _subject(rule: Rule) -> str:
    labels = [label for label in rule.per if label != rule.scope]
    if rule.scope == "call" or (rule.is_local and not labels):
        return f"Each {rule.scope}"
    if not labels:
        return "All calls together"
    each = (
        f"Each {labels[0]}" if len(labels) == 1 else f"Each combination of {listed(labels, 'and')}"
    )
    return f"{each} of a {rule.scope}" if rule.is_local else each


def _period(rule: Rule) -> str:
    if rule.window == "minute":
        return " a minute"
    if rule.window:
        return f" {'an' if rule.window == 'hour' else 'a'} {rule.window} ({rule.timezone})"
    return "" if rule.is_local or "session" in rule.per else " in all, with no reset"


def _effect(rule: Rule) -> str:
    swaps = (f"calls to {model} go to {stand_in}" for model, stand_in in rule.to.items())
    until = f"until the {rule.window} ends or it is lifted" if rule.window else "until it is lifted"
    return {
        "block": "the call is refused, or its stream is cut",
        "alert": "nothing is stopped",
        "trim": "the history, documents or reply are shortened to fit",
        "downgrade": f"{', '.join(swaps)}; nothing is stopped",
        "wait": f"calls wait up to {format_duration(rule.max_wait_seconds)} for the next window",
        "kill": f"calls are refused, and the kill switch is on for them {until}",
    }[rule.action]


def _alert_occasions(rule: Rule) -> Iterator[str]:
    if rule.alert.at:
        yield f"at {listed((f'{percent:g}%' for percent in rule.alert.at), 'and')}"
    elif rule.is_local and rule.action == "alert":
        yield "at 100%"
    if rule.alert.forecast:
        yield f"when the pace will exhaust the {rule.window}"
    if rule.alert.spike:
        yield f"at {rule.alert.spike:g} times the usual pace"


def _receiver(receiver: Receiver, timezone: str) -> str:
    if receiver.slack:
        users = receiver.slack.users
        kind = "a Slack channel" + (f", with buttons for {listed(users, 'and')}" if users else "")
    else:
        signed = receiver.webhook and receiver.webhook.secret
        kind = "a signed webhook" if signed else "an unsigned webhook"
    if receiver.digest is not None:
        return f"{kind}, and gets a digest at {receiver.digest:%H:%M} ({timezone})"
    return kind


def _price(price: Price) -> Iterator[str]:
    for key, value in price:
        if value is None:
            continue
        if key == "like":
            yield f"priced like {value}"
        elif key == "max_output_tokens":
            yield f"replies of up to {value:,} tokens"
        else:
            yield f"{key} ${value:f} a million tokens"
