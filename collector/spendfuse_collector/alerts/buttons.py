"""The buttons that an alert offers, and what each would do."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime

from spendfuse.rules.matching import literal
from spendfuse.rules.model import Rule, RuleSet
from spendfuse_collector.alerts import events, wording
from spendfuse_collector.alerts.events import AccountEvent, Event
from spendfuse_collector.alerts.slack_blocks import Block, button

KILL, RESUME, RAISE, SILENCE, SILENCE_RULE = "kill", "resume", "raise", "silence", "silence_rule"
SILENCE_HOURS = 8


def buttons_for(
    alert_id: str, event: Event, rules: RuleSet, receiver: str, now: datetime
) -> list[Block]:
    value = _value(receiver, alert_id)
    if isinstance(event, events.KillStarted):
        return [resume_button(receiver, event.kill_id, event.match)]
    offered = []
    if (match := kill_match(event, rules)) is not None:
        question = (
            f"This cuts and refuses the model calls of {wording.match_name(match)}, "
            "in every process, until someone resumes them."
        )
        label = "Kill" if match else "Kill everything"
        offered.append(button(label, KILL, value, question) | {"style": "danger"})
    if isinstance(event, events.SpendEvent) and event.resets_at and event.resets_at > now:
        old, new = (wording.amount(event.measure, n) for n in (event.limit, raised_limit(event)))
        until = wording.Clock(rules, event.rule, now).time(event.resets_at)
        question = f"From {old} to {new} until {until}, for {wording.account_name(event)}."
        offered.append(button("Raise for this window", RAISE, value, question))
    if isinstance(event, events.CallsStopped | events.LocalThresholdCrossed) and event.rule:
        offered.append(silence_rule_button(receiver, alert_id))
    elif isinstance(event, events.SpendEvent):
        offered.append(button(f"Silence for {SILENCE_HOURS} h", SILENCE, value))
    return offered


def resume_button(receiver: str, kill_id: str, match: Mapping[str, tuple[str, ...]]) -> Block:
    question = f"This lets the model calls of {wording.match_name(match)} go out again."
    return button("Resume", RESUME, _value(receiver, kill_id), question) | {"style": "primary"}


def silence_rule_button(receiver: str, alert_id: str) -> Block:
    label = f"Silence this rule for {SILENCE_HOURS} h"
    return button(label, SILENCE_RULE, _value(receiver, alert_id))


def kill_match(event: Event, rules: RuleSet) -> dict[str, tuple[str, ...]] | None:
    """The calls that an alert is about, if killing them would make sense."""
    if isinstance(event, events.CallsStopped) and list(event.tenants.values()) == [event.calls]:
        return {"tenant": (literal(next(iter(event.tenants))),)}
    rule = wording.rule_named(rules, event.rule)
    if rule is None or not isinstance(event, events.SpendEvent):
        return None
    if isinstance(event, events.ThresholdCrossed) and event.action == "kill":
        return None if event.is_exhausted else _account_match(rule, event)
    return _account_match(rule, event)


def _account_match(rule: Rule, event: AccountEvent) -> dict[str, tuple[str, ...]]:
    return {**rule.match, **{label: (literal(value),) for label, value in event.key}}


def raised_limit(event: AccountEvent) -> int:
    """Half as much again: room to get through the night, not to forget about it."""
    base = max(event.limit, event.spent, 1)
    return base + (base + 1) // 2


def _value(receiver: str, target_id: str) -> str:
    return json.dumps([receiver, target_id])
