"""Alerts, their outbox, and what keeps them from being told twice."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, Table, Text, text

from spendfuse_collector.store.schema import Name, metadata

_UNROUTED = text("NOT routed")

alerts = Table(
    "alerts",
    metadata,
    Column("id", Name, primary_key=True),  # sorts by time
    Column("at", Double, nullable=False, index=True),
    Column("kind", Text, nullable=False),
    Column("rule", Name),
    Column("event", Text, nullable=False),  # JSON
    # False while it was only seen by a process that knows no receivers.
    Column("routed", Boolean, nullable=False),
    Index("alerts_unrouted_idx", "at", postgresql_where=_UNROUTED, sqlite_where=_UNROUTED),
)

outbox = Table(
    "outbox",
    metadata,
    Column("alert_id", Name, primary_key=True),
    Column("receiver", Name, primary_key=True),
    Column("at", Double, nullable=False),
    # Alerts of one topic may share a message; those of one subject are sent in order.
    Column("topic", Name, nullable=False),
    Column("subject", Name, nullable=False),
    Column("mutable", Boolean, nullable=False),  # a silence can hold it back
    Column("state", Name, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("error", Text),
    Column("tried_at", Double, nullable=False),  # 0 until the first attempt
    Index("outbox_state_idx", "state", "receiver", "tried_at"),
)

# One row for each receiver, through which replicas take turns at it.
receiver_turns = Table(
    "receiver_turns",
    metadata,
    Column("receiver", Name, primary_key=True),
    Column("ready_at", Double, nullable=False),
    Column("claimed_until", Double, nullable=False),
    Column("failures", Integer, nullable=False),  # in a row
)

# Whoever inserts a mark is the first to do the thing that it names.
alert_marks = Table(
    "alert_marks",
    metadata,
    Column("id", Name, primary_key=True),
    Column("expires_at", Double, nullable=False, index=True),
)

# Stopped or unpriced calls that no alert has told of yet.
alert_tallies = Table(
    "alert_tallies",
    metadata,
    Column("id", Name, primary_key=True),
    Column("untold", Text),  # an event, as JSON
    Column("quiet_until", Double, nullable=False),
)

silences = Table(
    "silences",
    metadata,
    Column("id", Name, primary_key=True),
    Column("receiver", Name, nullable=False),
    Column("rule", Name, nullable=False),
    Column("key", Text, nullable=False),  # JSON; [] for the whole rule
    Column("until", Double, nullable=False),
    Column("origin", Text, nullable=False),
)

# The recent past of accounts whose rule has `forecast` or `spike`. Rollups know only their days.
account_hours = Table(
    "account_hours",
    metadata,
    Column("id", Name, primary_key=True),
    Column("hour", Integer, primary_key=True, autoincrement=False, index=True),  # since the epoch
    Column("account", Text, nullable=False),  # JSON: rule, key and measure
    Column("amount", BigInteger, nullable=False),
    Column("judged_amount", BigInteger, nullable=False),
    Column("judged_at", Double, nullable=False),
)
