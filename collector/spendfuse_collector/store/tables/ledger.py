"""The ledger of calls, and the rollups and runs that are derived from it."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Index,
    Integer,
    LargeBinary,
    PrimaryKeyConstraint,
    SmallInteger,
    Table,
    Text,
    text,
)

from spendfuse_collector.store.schema import Name, metadata

# Each has a column, which holds "" when the label is missing. The rest share `other_labels`.
STANDARD_LABELS = ("service", "provider", "model", "stage", "node", "tenant", "user", "session")
OTHER_LABELS = "other_labels"
LABEL_COLUMNS = (*STANDARD_LABELS, OTHER_LABELS)
# Those that the calls of one run have in common.
RUN_LABEL_COLUMNS = ("service", "tenant", "user", "session", OTHER_LABELS)
TOTALS = (
    "calls",
    "refused",
    "unpriced",
    "input_tokens",
    "output_tokens",
    "nano_usd",
    "estimated_nano_usd",
)


def _labels(names: tuple[str, ...] = LABEL_COLUMNS) -> list[Column[Any]]:
    return [Column(name, Name, nullable=False) for name in names]


def _totals() -> list[Column[Any]]:
    return [Column(name, BigInteger, nullable=False) for name in TOTALS]


def _partial_index(column: str) -> Index:
    where = text(f"{column} IS NOT NULL")
    return Index(f"calls_{column}_idx", column, postgresql_where=where, sqlite_where=where)


calls = Table(
    "calls",
    metadata,
    Column("ended_ns", BigInteger, primary_key=True),
    Column("trace_id", LargeBinary, primary_key=True),
    Column("span_id", LargeBinary, primary_key=True),
    # False for the twin of another row: kept so that it is known when it is sent again.
    Column("counted", Boolean, nullable=False),
    *_totals(),
    *_labels(),
    Column("run_id", Name, nullable=False),
    Column("started_ns", BigInteger, nullable=False),
    Column("parent_span_id", LargeBinary, nullable=False),
    Column("ours", Boolean, nullable=False),
    Column("operation", Text, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("cost_source", Text, nullable=False),
    Column("cache_read_tokens", Integer, nullable=False),
    Column("cache_write_tokens", Integer, nullable=False),
    Column("reasoning_tokens", Integer, nullable=False),
    Column("output_limit", Integer, nullable=False),
    Column("response_model", Text),
    Column("response_id", Text),
    Column("error_type", Text),
    Column("rule", Text),
    Column("action", Text),
    Column("cause", Text),
    Column("shape", Text),
    Column("from_sdk", Boolean, nullable=False),
    # Hashes under which a twin looks for the row; NULL where it can't have one.
    Column("response_key", BigInteger),
    Column("family_key", BigInteger),
    Column("nesting_key", BigInteger),
    _partial_index("response_key"),
    _partial_index("family_key"),
    _partial_index("nesting_key"),
)

# The days that daily rollups cover, in the time zone of the rules when each was opened.
days = Table(
    "days",
    metadata,
    Column("start", BigInteger, primary_key=True, autoincrement=False),
    Column("end", BigInteger, nullable=False),
    Column("opened_at", BigInteger, nullable=False),
    Column("pruned", Boolean, nullable=False),
)

rollups = Table(
    "rollups",
    metadata,
    Column("cut", SmallInteger, nullable=False),
    Column("start", BigInteger, nullable=False),
    # Stands for the labels in the key: together they are too long for an index.
    Column("digest", BigInteger, nullable=False),
    *_totals(),
    *_labels(),
    PrimaryKeyConstraint("cut", "start", "tenant", "digest"),
    sqlite_with_rowid=False,
)

runs = Table(
    "runs",
    metadata,
    Column("run_id", Name, primary_key=True),
    # When the first and the last of its calls ended.
    Column("first_ns", BigInteger, nullable=False),
    Column("last_ns", BigInteger, nullable=False),
    Column("started_ns", BigInteger, nullable=False),
    # Rises with the cost, in coarse steps: one index finds the dearest and counts the rest.
    Column("cost_bin", SmallInteger, nullable=False),
    *_totals(),
    *_labels(RUN_LABEL_COLUMNS),
    Column("stopped_by", Text),
    Index("runs_cost_bin_idx", "cost_bin", "first_ns"),
    sqlite_with_rowid=False,
)
