"""Which of a receiver's pending alerts go next, and which of them share a message. Pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from spendfuse_collector.store.outbox import OutboxRow

# More subjects than this, in one topic and within STORM_SECONDS, are a storm.
MOST_CALM_SUBJECTS = 5
STORM_SECONDS = 60
# A storm's next message waits for a lull: longer, the more messages it has had.
_LULL_SECONDS = (3, 10, 30)


class Message(NamedTuple):
    due_at: float
    rows: list[OutboxRow]


def next_message(
    pending: Sequence[OutboxRow], recently_sent: Sequence[OutboxRow], now: float
) -> Message:
    """For Slack: all that is pending of one topic. `recently_sent` covers STORM_SECONDS."""
    sent = _by_topic(recently_sent)
    messages = [
        Message(max(_due_at(rows, sent[topic]), now), rows)
        for topic, rows in _by_topic(pending).items()
    ]
    return min(messages, key=lambda message: (message.due_at, _priority(message.rows[0])))


def next_events(pending: Sequence[OutboxRow], most: int) -> list[OutboxRow]:
    """For a webhook: the oldest of each subject, so that a resume never overtakes its kill."""
    oldest = {(row.topic, row.subject): row for row in reversed(pending)}
    return sorted(oldest.values(), key=_priority)[:most]


def _priority(row: OutboxRow) -> tuple[int, bool, str]:
    # What keeps failing goes to the back, where it can't jam the rest. Then kills come first.
    return row.attempts, row.mutable, row.alert_id


def _due_at(pending: Sequence[OutboxRow], sent: Sequence[OutboxRow]) -> float:
    if not sent or len({row.subject for row in (*pending, *sent)}) <= MOST_CALM_SUBJECTS:
        return 0
    sent_at = {row.tried_at for row in sent}
    lull_seconds = _LULL_SECONDS[min(len(sent_at), len(_LULL_SECONDS)) - 1]
    return min(max(row.at for row in pending) + lull_seconds, max(sent_at) + STORM_SECONDS)


def _by_topic(rows: Iterable[OutboxRow]) -> defaultdict[str, list[OutboxRow]]:
    topics = defaultdict(list)
    for row in rows:
        topics[row.topic].append(row)
    return topics
