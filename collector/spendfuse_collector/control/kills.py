"""The kill switch: start a kill, lift one, and list those in force."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime

from sqlalchemy import Connection

from spendfuse.rules.labels import OBSERVED_LABELS
from spendfuse.rules.matching import literal
from spendfuse.rules.measures import format_amount, format_duration
from spendfuse.rules.model import Key, RuleSet
from spendfuse.rules.problems import unknown
from spendfuse.wire.kills import RUN
from spendfuse.wire.kills import describe as describe
from spendfuse_collector.alerts.events import KillLifted, KillStarted
from spendfuse_collector.alerts.notices import announce
from spendfuse_collector.store import fleet
from spendfuse_collector.store import kills as stored
from spendfuse_collector.store.accounts import AccountChange
from spendfuse_collector.store.actions import log_action, storable
from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.kills import StoredKill

Match = Mapping[str, tuple[str, ...]]

# Every kill in force is sent to every process, and checked on its calls.
MOST_VALUES = 1000
LONGEST_VALUE = 1000
LONGEST_REASON = 1000
_ID_BYTES = 6


@dataclass(frozen=True)
class KillStatus:
    id: str
    match: dict[str, tuple[str, ...]]  # empty: everything
    reason: str
    origin: str
    rule: str | None  # the rule that tripped it
    created_at: datetime
    expires_at: datetime | None
    applied: int  # live processes that have applied it
    processes: int  # live processes


def exactly(labels: Mapping[str, str] | Key) -> dict[str, tuple[str, ...]]:
    """The match for these very values: a tenant named `*` is not every tenant."""
    return {label: (literal(value),) for label, value in dict(labels).items()}


def kill(
    conn: Connection,
    rules: RuleSet,
    match: Match,
    *,
    reason: str,
    origin: str,
    for_seconds: float | None = None,
) -> KillStatus:
    """Stop the calls that match; an empty match stops all. Raises ValueError for bad input."""
    _check(rules, match, reason, for_seconds)
    expires_at = None if for_seconds is None else now_epoch_seconds(conn) + for_seconds
    started = stored.insert_kill(
        conn,
        secrets.token_hex(_ID_BYTES),
        match,
        reason=storable(reason),
        origin=storable(origin),
        rule=None,
        expires_at=expires_at,
    )
    assert started is not None
    detail = "until lifted" if for_seconds is None else f"for {format_duration(for_seconds)}"
    _tell_of_start(conn, rules, started, detail)
    return _status(started, fleet.applied_versions(conn))


def resume(
    conn: Connection, rules: RuleSet, kill_id: str, *, reason: str, origin: str
) -> KillStatus | None:
    """Lift a kill. None if no kill with that id is in force."""
    lifted = stored.lift_kill(conn, storable(kill_id))
    if lifted is None:
        return None
    _tell_of_end(conn, rules, lifted, storable(reason), storable(origin), expired=False)
    return _status(lifted, fleet.applied_versions(conn))


def list_kills(conn: Connection, rules: RuleSet) -> list[KillStatus]:
    """The kills in force, newest first."""
    versions = fleet.applied_versions(conn)
    return [_status(found, versions) for found in reversed(stored.kills_in_force(conn))]


def lift_expired(conn: Connection, rules: RuleSet) -> None:
    for lifted in stored.lift_expired_kills(conn):
        reason = "its rule's window ended" if lifted.rule else "its time was up"
        _tell_of_end(conn, rules, lifted, reason, "clock", expired=True)


def trip(conn: Connection, rules: RuleSet, changes: Iterable[AccountChange]) -> None:
    """Start a kill for each exhausted account of a `kill` rule, once a window."""
    for change in changes:
        rule = change.rule
        if rule.action != "kill" or not change.exhausted_after:
            continue
        # The id follows from the account, and a lifted kill's row stays: so it trips only once.
        account = json.dumps([rule.name, change.key, change.window_start]).encode()
        kill_id = hashlib.sha256(account).hexdigest()[: 2 * _ID_BYTES]
        ends_at = change.window_end
        if stored.has_kill(conn, kill_id) or (ends_at and ends_at <= now_epoch_seconds(conn)):
            continue
        spent, limit = (
            format_amount(change.measure, n) for n in (change.spent_after, change.limit)
        )
        unit = "" if change.measure == "usd" else f" {change.measure}"
        started = stored.insert_kill(
            conn,
            kill_id,
            {**rule.match, **exactly(change.key)},
            reason=f"{rule.name} is exhausted: {spent} of {limit}{unit} spent",
            origin=f"rule {rule.name}",
            rule=rule.name,
            expires_at=ends_at,
        )
        if started:
            detail = "until the window ends" if ends_at else "until lifted"
            _tell_of_start(conn, rules, started, detail)


def _check(rules: RuleSet, match: Match, reason: str, for_seconds: float | None) -> None:
    labels = (*rules.label_keys(), *OBSERVED_LABELS, RUN)
    for label in match:
        # A kill on a label that no call has would stop nothing, and look as if it had.
        if label not in labels:
            raise ValueError(unknown("label", label, labels))
    values = [value for globs in match.values() for value in globs]
    if len(values) > MOST_VALUES or any(len(value) > LONGEST_VALUE for value in values):
        raise ValueError(
            f"a kill takes up to {MOST_VALUES:,} values of up to {LONGEST_VALUE:,} characters"
        )
    if any(value != storable(value) for value in values):
        raise ValueError("a value holds a character that no label can have")
    if len(reason) > LONGEST_REASON:
        raise ValueError(f"the reason is over {LONGEST_REASON:,} characters")
    if for_seconds is not None and not for_seconds > 0:
        raise ValueError("`for` must be more than 0; leave it out to kill until lifted")


def _tell_of_start(conn: Connection, rules: RuleSet, started: StoredKill, detail: str) -> None:
    reason, origin = started.reason, started.origin
    detail = f"{started.id}, {detail}"
    log_action(conn, "kill", describe(started.match), reason=reason, origin=origin, detail=detail)
    event = KillStarted(
        kill_id=started.id,
        match=started.match,
        reason=reason,
        origin=origin,
        rule=started.rule,
        expires_at=started.expires_at,
    )
    announce(conn, rules, event)


def _tell_of_end(
    conn: Connection, rules: RuleSet, lifted: StoredKill, reason: str, origin: str, *, expired: bool
) -> None:
    subject = describe(lifted.match)
    log_action(conn, "resume", subject, reason=reason, origin=origin, detail=lifted.id)
    event = KillLifted(
        kill_id=lifted.id,
        match=lifted.match,
        reason=reason,
        origin=origin,
        rule=lifted.rule,
        expired=expired,
    )
    announce(conn, rules, event)


def _status(found: StoredKill, applied_versions: Sequence[tuple[int, int]]) -> KillStatus:
    fields = asdict(found)
    version = fields.pop("version")
    return KillStatus(
        **fields,
        applied=sum(count for applied, count in applied_versions if applied >= version),
        processes=sum(count for _, count in applied_versions),
    )
