"""An alert as the JSON that a webhook receives."""

from __future__ import annotations

from typing import Any

from spendfuse.rules.measures import json_amount, usd_text
from spendfuse.rules.model import RuleSet
from spendfuse_collector.alerts.context import Alert
from spendfuse_collector.alerts.events import AccountEvent, Digest
from spendfuse_collector.alerts.links import dashboard_url
from spendfuse_collector.alerts.wording import tell

_TYPES = {
    "threshold": "budget.threshold",
    "forecast": "budget.forecast",
    "spike": "budget.spike",
    "raise": "budget.raised",
    "stuck": "budget.stuck",
    "stopped": "calls.stopped",
    "local_threshold": "calls.threshold",
    "unpriced": "calls.unpriced",
    "kill": "kill.started",
    "resume": "kill.lifted",
    "digest": "digest.daily",
    "test": "receiver.test",
}
_AMOUNTS = ("limit", "spent", "projected", "recent", "usual", "previous_limit", "held")


def webhook_event(alert: Alert, rules: RuleSet) -> dict[str, Any]:
    event = alert.event
    data = event.model_dump(mode="json", exclude={"kind"})
    if isinstance(event, AccountEvent):
        data |= _account(event)
    if isinstance(event, Digest):
        for field in [field for field in data if field.endswith("cost_nano_usd")]:
            data[field.replace("cost_nano_usd", "usd")] = usd_text(data.pop(field))
        data["fullest"] = [row.model_dump(mode="json") | _account(row) for row in event.fullest]
    if context := alert.context:
        data["top"] = {
            label: {value: json_amount(context.measure, figure) for value, figure in values}
            for label, values in context.top.items()
        }
        if context.per_hour is not None:
            data["per_hour"] = json_amount(context.measure, context.per_hour)
        if context.runs_out_at:
            data["runs_out_at"] = context.runs_out_at.isoformat()
    story = tell(event, rules, alert.at)
    data |= {**story._asdict(), "url": dashboard_url(event, rules)}
    return {"type": _TYPES[event.kind], "timestamp": alert.at.isoformat(), "data": data}


def _account(event: AccountEvent) -> dict[str, Any]:
    amounts = {name: json_amount(event.measure, n) for name, n in event if name in _AMOUNTS}
    return {"key": dict(event.key), **amounts}
