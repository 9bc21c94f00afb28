"""Empties one receiver's outbox: claim its turn, send, and only then mark.

The turn is a row, so replicas keep one pace between them. A replica that dies while it sends
loses its claim after a few seconds, and the message goes again: better twice than never.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import Connection

from spendfuse.rules.model import RuleSet
from spendfuse_collector.alerts import grouping, posting
from spendfuse_collector.alerts.context import load_alerts, with_context
from spendfuse_collector.alerts.posting import Failure
from spendfuse_collector.alerts.silences import silenced_among
from spendfuse_collector.alerts.slack_messages import (
    is_summarised,
    slack_message,
    without_superseded,
)
from spendfuse_collector.alerts.webhook_events import webhook_event
from spendfuse_collector.store import outbox
from spendfuse_collector.store.database import Database
from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.outbox import Turn

logger = logging.getLogger(__name__)

GIVE_UP_SECONDS = 86_400
_SLACK_PACE_SECONDS = 1
_WEBHOOK_PACE_SECONDS = 0.01
_MOST_EVENTS_A_TURN = 20
# A request starts only this early in a turn, so that it ends before the claim does.
_STARTING_SECONDS = 2
_CLAIM_SECONDS = _STARTING_SECONDS + posting.TIMEOUT_SECONDS + 1
_CLAIMED_POLL_SECONDS = 0.25
# By failures in a row. Quick for five minutes, so that a short outage costs little delay.
_BACKOFF_SECONDS = (1, 2, 4, 8, *[10] * 30, 60)


class _Claim(NamedTuple):
    turn: Turn
    alert_ids: list[str]


class _Request(NamedTuple):
    alert_ids: Sequence[str]
    body: dict[str, Any]


async def deliver_next(
    db: Database, sender: posting.Sender, rules: RuleSet, receiver: str, *, hurry: bool = False
) -> float | None:
    """Take one turn. Returns the seconds until the next is due, or None if nothing is pending.

    In a hurry, a storm's alerts don't wait for a lull.
    """
    if not await db.read(outbox.has_pending, receiver):
        return None
    started = time.monotonic()
    claim = await db.write(_claim, rules, receiver, hurry)
    if not isinstance(claim, _Claim):
        return claim
    results: list[tuple[Sequence[str], Failure | None]] = []
    try:
        requests = await db.read(_compose, rules, receiver, claim.alert_ids)
    except Exception:
        # Counted as an attempt, so that an alert which can't be worded jams no other.
        failed = claim.alert_ids, Failure("the collector could not compose it", final=False)
        await db.write(_settle, rules, claim.turn, [failed])
        raise
    for request in requests:
        if time.monotonic() - started > _STARTING_SECONDS:
            if results:
                break
            # Composing was slow. Renew the claim, unless another replica has taken over.
            if (renewed := await db.write(_renew, claim.turn)) is None:
                return 0
            claim = claim._replace(turn=renewed)
        message_id = f"msg_{request.alert_ids[0]}"
        failure = await sender.send(rules.receivers[receiver], message_id, request.body)
        results.append((request.alert_ids, failure))
        if failure:
            _log(receiver, len(request.alert_ids), failure, claim.turn)
            if not failure.final:
                break
    await db.write(_settle, rules, claim.turn, results)
    return 0


def abandon_old(conn: Connection) -> list[str]:
    """Give up on what has been pending for a day. Returns the receiver of each."""
    now = now_epoch_seconds(conn)
    return outbox.abandon(conn, now - GIVE_UP_SECONDS, now, "no collector sent it within a day")


def _claim(conn: Connection, rules: RuleSet, receiver: str, hurry: bool) -> _Claim | float | None:
    turn = outbox.lock_turn(conn, receiver)
    now = now_epoch_seconds(conn)
    if now < turn.claimed_until:
        return _CLAIMED_POLL_SECONDS
    if now < turn.ready_at:
        return turn.ready_at - now
    pending = outbox.pending(conn, receiver)
    if silenced := silenced_among(conn, pending, now):
        outbox.set_state(conn, receiver, sorted(silenced), "silenced", now)
        pending = [row for row in pending if row.alert_id not in silenced]
    if not pending:
        return None
    if rules.receivers[receiver].slack:
        sent = [] if hurry else outbox.sent_since(conn, receiver, now - grouping.STORM_SECONDS)
        due_at, rows = grouping.next_message(pending, sent, now)
        if due_at > now:
            return due_at - now
    else:
        rows = grouping.next_events(pending, _MOST_EVENTS_A_TURN)
    turn = turn._replace(claimed_until=now + _CLAIM_SECONDS)
    outbox.save_turn(conn, turn)
    return _Claim(turn, [row.alert_id for row in rows])


def _renew(conn: Connection, turn: Turn) -> Turn | None:
    if outbox.lock_turn(conn, turn.receiver) != turn:
        return None
    turn = turn._replace(claimed_until=now_epoch_seconds(conn) + _CLAIM_SECONDS)
    outbox.save_turn(conn, turn)
    return turn


def _compose(conn: Connection, rules: RuleSet, receiver: str, ids: list[str]) -> list[_Request]:
    now = datetime.fromtimestamp(now_epoch_seconds(conn), UTC)
    alerts = load_alerts(conn, ids)
    if not rules.receivers[receiver].slack:
        alerts = with_context(conn, rules, alerts, now)
        return [_Request([alert.id], webhook_event(alert, rules)) for alert in alerts]
    alerts = without_superseded(alerts)
    if not is_summarised(alerts):
        alerts = with_context(conn, rules, alerts, now)
    return [_Request(ids, slack_message(alerts, rules, receiver, now))]


def _settle(
    conn: Connection,
    rules: RuleSet,
    turn: Turn,
    results: Sequence[tuple[Sequence[str], Failure | None]],
) -> None:
    still_ours = outbox.lock_turn(conn, turn.receiver) == turn
    now = now_epoch_seconds(conn)
    is_slack = rules.receivers[turn.receiver].slack is not None
    pause_seconds = _SLACK_PACE_SECONDS if is_slack else _WEBHOOK_PACE_SECONDS * len(results)
    failures = 0
    for alert_ids, failure in results:
        if failure is None:
            outbox.set_state(conn, turn.receiver, alert_ids, "sent", now)
        elif failure.final:
            outbox.set_state(conn, turn.receiver, alert_ids, "failed", now, failure.error)
        else:
            outbox.set_state(conn, turn.receiver, alert_ids, "pending", now, failure.error)
            backoff_seconds = _BACKOFF_SECONDS[min(turn.failures, len(_BACKOFF_SECONDS) - 1)]
            pause_seconds = max(backoff_seconds, failure.retry_after_seconds)
            failures = turn.failures + 1
    if still_ours:
        outbox.save_turn(conn, Turn(turn.receiver, now + pause_seconds, 0, failures))


def _log(receiver: str, alerts: int, failure: Failure, turn: Turn) -> None:
    if failure.final:
        logger.error("gave up on %d alert(s) for receiver %s: %s", alerts, receiver, failure.error)
    elif turn.failures % 60 == 0:
        logger.warning("receiver %s is failing, and will be retried: %s", receiver, failure.error)
