"""Alerts as a Slack message: a few in full, a storm as a summary."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from spendfuse.rules.model import RuleSet
from spendfuse_collector.alerts import buttons, events, links, slack_blocks, wording
from spendfuse_collector.alerts.context import Alert
from spendfuse_collector.alerts.events import AccountEvent, Event
from spendfuse_collector.alerts.grouping import MOST_CALM_SUBJECTS
from spendfuse_collector.alerts.slack_blocks import Block, code, escape
from spendfuse_collector.alerts.wording import Clock, amount, tell
from spendfuse_collector.words import counted

_ICONS = {"critical": "🔴", "warning": "🟠", "info": "🔵"}
_MOST_LISTED = 10
_MOST_TENANTS = 3
_BAR_CELLS = 10
_PLAIN_WORD = re.compile(r"\w[\w-]{0,60}(=[\w.:/-]{1,60})?", re.ASCII)
_SUMMARIES = {
    "forecast": "will run out early",
    "spike": "spiked",
    "kill": "killed",
    "resume": "resumed",
    "raise": "raised",
    "stuck": "with credit held by a lost process",
    "unpriced": "with no price",
}


def without_superseded(alerts: Sequence[Alert]) -> list[Alert]:
    """Fold an account's lower thresholds into its highest."""
    kept: dict[object, Alert] = {}
    for alert in alerts:
        event = alert.event
        if not isinstance(event, events.ThresholdCrossed):
            kept[alert.id] = alert
            continue
        account = event.rule, event.key, event.measure, event.window_start, event.limit
        if (earlier := kept.pop(account, None)) is not None:
            assert isinstance(earlier.event, events.ThresholdCrossed)
            lower, higher = sorted((earlier.event, event), key=lambda event: event.percent)
            passed = (*lower.also_passed, lower.percent, *higher.also_passed)
            alert = replace(alert, event=higher.model_copy(update={"also_passed": passed}))
        kept[account] = alert
    return list(kept.values())


def is_summarised(alerts: Sequence[Alert]) -> bool:
    return len(alerts) > MOST_CALM_SUBJECTS


def slack_message(
    alerts: Sequence[Alert], rules: RuleSet, receiver: str, now: datetime
) -> dict[str, Any]:
    if is_summarised(alerts):
        return _summary(alerts, rules, receiver, now)
    lines, blocks = [], []
    for alert in alerts:
        severity, title, text = tell(alert.event, rules, now)
        title = f"{_ICONS[severity]} {title}"
        lines.append(f"{title}. {text}")
        blocks += [slack_blocks.header(title), slack_blocks.paragraph(text)]
        clock = Clock(rules, alert.event.rule, now)
        if facts := _facts(alert, clock):
            blocks.append(slack_blocks.fields(facts))
        offered = buttons.buttons_for(alert.id, alert.event, rules, receiver, now)
        blocks += _actions(offered, rules, receiver)
        blocks.append(slack_blocks.footnote(_footnote(alert, offered, rules, receiver, clock)))
    return slack_blocks.message("\n".join(lines), blocks)


def _takes_presses(rules: RuleSet, receiver: str) -> bool:
    slack = rules.receivers[receiver].slack
    return bool(slack and slack.users)


def _actions(offered: list[Block], rules: RuleSet, receiver: str) -> list[Block]:
    wanted = offered and _takes_presses(rules, receiver)
    return [{"type": "actions", "elements": offered}] if wanted else []


def _facts(alert: Alert, clock: Clock) -> dict[str, str]:
    event, context = alert.event, alert.context
    facts = {}
    if isinstance(event, AccountEvent):
        facts["Spent"] = f"{wording.spent_of_limit(event)}\n{_bar(event)}"
        is_open = event.resets_at is None or event.resets_at > clock.now
        if context and context.per_hour is not None and is_open:
            facts["Pace"] = f"{amount(event.measure, context.per_hour)} an hour"
            if context.runs_out_at:
                facts["Runs out"] = f"at about {clock.time_ahead(context.runs_out_at)}"
            elif not event.is_exhausted:
                facts["Runs out"] = "not in this window, at this pace"
        if is_open:
            facts["Resets"] = clock.time_ahead(event.resets_at) if event.resets_at else "never"
    if isinstance(event, events.Tally):
        labels = event.latest_labels
        shown = [name for name in ("service", "stage", "model", "tenant", "user") if name in labels]
        if shown:
            heading = "Latest call" if event.calls > 1 else "Call"
            facts[heading] = "\n".join(f"{name} {code(labels[name])}" for name in shown)
        if len(event.tenants) > 1:
            tenants = Counter(event.tenants).most_common(_MOST_TENANTS)
            lines = (f"{code(tenant)} {counted(calls, 'call')}" for tenant, calls in tenants)
            facts["Most affected tenants"] = "\n".join(lines)
    if context:
        for label, values in context.top.items():
            lines = (f"{code(value)} {amount(context.measure, n)}" for value, n in values)
            facts[f"Top {label}s"] = "\n".join(lines)
    if isinstance(event, events.Digest) and event.fullest:
        facts["Fullest budgets now"] = "\n".join(
            f"{code(wording.account_name(row))} {wording.spent_of_limit(row)}"
            for row in event.fullest
        )
    return facts


def _bar(event: AccountEvent) -> str:
    full = round(min(_fullness(event), 1) * _BAR_CELLS)
    return "▰" * full + "▱" * (_BAR_CELLS - full)


def _fullness(event: events.BaseEvent) -> float:
    if not isinstance(event, AccountEvent):
        return 0
    return event.spent / event.limit if event.limit else 1


def _footnote(
    alert: Alert, offered: list[Block], rules: RuleSet, receiver: str, clock: Clock
) -> str:
    event = alert.event
    # Its own time, which is not the message's if delivery was held up.
    parts = [f"Spendfuse, {clock.time(alert.at)}"]
    if isinstance(event, events.ThresholdCrossed) and event.also_passed:
        parts.append(f"also passed {', '.join(f'{p:g}%' for p in event.also_passed)}")
    if isinstance(event, events.KillStarted):
        parts.append(f"to lift it: `spendfuse resume {escape(event.kill_id)}`")
    if isinstance(event, events.CreditStuck):
        words = [event.rule, *(f"{label}={value}" for label, value in event.key)]
        if command := _command("release", words):
            parts.append(f"to free it: `{command}`")
    if url := links.dashboard_url(event, rules):
        label = "Open the run" if isinstance(event, events.Tally) else "Open the dashboard"
        parts.append(slack_blocks.link(url, label))
        if not _takes_presses(rules, receiver):
            for action in (offer["action_id"] for offer in offered):
                page = url if isinstance(event, AccountEvent) else links.alerts_url(rules)
                if page and action in (buttons.KILL, buttons.RAISE, buttons.RESUME):
                    parts.append(slack_blocks.link(page, action.capitalize()))
    elif isinstance(event, events.Tally) and event.latest_run_id:
        parts.append(f"run {code(event.latest_run_id)}")
    elif not _takes_presses(rules, receiver) and (command := _kill_command(event, rules)):
        parts.append(f"to stop it: `{command}`")
    return "  ·  ".join(parts)


def _kill_command(event: Event, rules: RuleSet) -> str | None:
    match = buttons.kill_match(event, rules) or {}
    return _command("kill", [f"{label}={'|'.join(globs)}" for label, globs in match.items()])


def _command(name: str, words: Sequence[str]) -> str | None:
    """Only where it is safe to paste into any shell."""
    is_plain = words and all(_PLAIN_WORD.fullmatch(word) for word in words)
    return f"spendfuse {name} {' '.join(words)}" if is_plain else None


def _summary(
    alerts: Sequence[Alert], rules: RuleSet, receiver: str, now: datetime
) -> dict[str, Any]:
    severities = list(_ICONS)
    told = sorted(
        ((alert.event, tell(alert.event, rules, now)) for alert in reversed(alerts)),
        key=lambda pair: (severities.index(pair[1].severity), -_fullness(pair[0])),
    )
    worst, story = told[0]
    counts = Counter(_happening(event) for event, _ in told)
    rule = worst.rule if all(event.rule == worst.rule for event, _ in told) else None
    happened = ", ".join(f"{counted(n, noun)} {what}" for (noun, what), n in counts.items())
    whose = f"{wording.one_line(rule, 100)}: " if rule else ""
    title = f"{_ICONS[story.severity]} {whose}{happened}"
    blocks = [slack_blocks.header(title)]
    if isinstance(worst, events.ThresholdCrossed):
        clock = Clock(rules, rule, now)
        effect = wording.threshold_effect(worst, wording.rule_named(rules, rule), clock)
        scope = f"Those at {worst.percent:g}%: " if len(counts) > 1 else ""
        blocks.append(slack_blocks.paragraph(scope + effect))

    lines = [f"• {_listed(event, story.title)}" for event, story in told[:_MOST_LISTED]]
    if len(told) > _MOST_LISTED:
        lines.append(f"… and {len(told) - _MOST_LISTED:,} more")
    blocks.append(slack_blocks.paragraph("\n".join(lines)))
    if rule:
        blocks += _actions([buttons.silence_rule_button(receiver, alerts[0].id)], rules, receiver)
    of_accounts = rule and isinstance(worst, AccountEvent)
    url = links.budgets_url("", rule, rules) if rule and of_accounts else links.alerts_url(rules)
    listing = "`spendfuse budgets`" if of_accounts else "`GET /v1/alerts`"
    whole = slack_blocks.link(url, "See them all") if url else f"{listing} lists them all"
    since = Clock(rules, rule, now).time(min(alert.at for alert in alerts))
    blocks.append(slack_blocks.footnote(f"Spendfuse, since {since}  ·  {whole}"))
    return slack_blocks.message(title, blocks)


def _happening(event: Event) -> tuple[str, str]:
    if isinstance(event, events.ThresholdCrossed):
        return "account", f"reached {event.percent:g}%"
    if isinstance(event, events.UnpricedModel):
        return "model", _SUMMARIES[event.kind]
    if isinstance(event, AccountEvent) or (isinstance(event, events.KillEvent) and event.rule):
        return "account", _SUMMARIES[event.kind]
    if isinstance(event, events.KillEvent):
        return "kill", "started" if event.kind == "kill" else "lifted"
    return "alert", "about single calls" if isinstance(event, events.Tally) else "of other kinds"


def _listed(event: Event, title: str) -> str:
    if isinstance(event, events.ThresholdCrossed) and event.key:
        title = wording.key_name(event.key)
    return f"{title}: {wording.spent_of_limit(event)}" if isinstance(event, AccountEvent) else title
