"""Sends each receiver a test, past the outbox, and says what came of it."""

from __future__ import annotations

import asyncio
import secrets
from datetime import UTC, datetime
from typing import NamedTuple

from spendfuse.rules.model import RuleSet
from spendfuse_collector.alerts import posting
from spendfuse_collector.alerts.context import Alert
from spendfuse_collector.alerts.events import Trial
from spendfuse_collector.alerts.slack_messages import slack_message
from spendfuse_collector.alerts.webhook_events import webhook_event


class TrialResult(NamedTuple):
    receiver: str
    kind: str  # slack or webhook
    error: str | None


async def try_receivers(rules: RuleSet) -> list[TrialResult]:
    async with posting.Sender() as sender:
        return await asyncio.gather(*(_try(sender, rules, name) for name in rules.receivers))


async def _try(sender: posting.Sender, rules: RuleSet, name: str) -> TrialResult:
    receiver, now = rules.receivers[name], datetime.now(UTC)
    alert = Alert(secrets.token_hex(12), now, Trial(receiver=name))
    if receiver.slack:
        kind, body = "slack", slack_message([alert], rules, name, now)
    else:
        kind, body = "webhook", webhook_event(alert, rules)
    failure = await sender.send(receiver, f"msg_{alert.id}", body)
    return TrialResult(name, kind, failure.error if failure else None)
