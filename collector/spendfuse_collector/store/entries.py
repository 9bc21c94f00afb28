"""One row of the ledger, and how rows are written and read."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, select, tuple_

from spendfuse.pricing.usage import CostSource
from spendfuse_collector.store.dialect import insert_new, lock, write_rows
from spendfuse_collector.store.tables.ledger import STANDARD_LABELS, calls

EntryKey = tuple[int, bytes, bytes]
# One figure for each of `TOTALS`, in that order.
Figures = tuple[int, int, int, int, int, int, int]
# A value for each of `STANDARD_LABELS`, then the other labels as a JSON object; "" for none.
LabelColumns = tuple[str, ...]

NANOSECONDS = 1_000_000_000
_COLUMNS = tuple(calls.c.keys())
_KEY = (calls.c.ended_ns, calls.c.trace_id, calls.c.span_id)
_KEY_NAMES = tuple(column.name for column in _KEY)
_STANDARD = frozenset(STANDARD_LABELS)
_BLANKS = ("",) * len(STANDARD_LABELS)


@dataclass(slots=True)
class Entry:
    ended_ns: int
    trace_id: bytes
    span_id: bytes
    run_id: str  # for another sender's span, its trace id in hex
    labels: Mapping[str, str]
    started_ns: int = 0
    parent_span_id: bytes = b""
    ours: bool = True  # written by Spendfuse's instrumentor
    operation: str = "chat"  # invoke_workflow: a run that was stopped between its model calls
    outcome: str = "ok"
    requests: int = 1
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    output_limit: int = 0  # the request's own; 0 for none
    cost_nano_usd: int = 0  # 0 when unpriced
    cost_source: CostSource = "list"
    response_model: str | None = None
    response_id: str | None = None
    error_type: str | None = None
    rule: str | None = None
    action: str | None = None
    cause: str | None = None
    shape: str | None = None
    from_sdk: bool = False  # traced in a provider's client library, below any framework
    counted: bool = True  # False: the twin of another entry, and in no total
    # Needed only as the entry is recorded, and not stored.
    leases: Sequence[str] = ()
    crossed: Sequence[str] = ()

    @property
    def key(self) -> EntryKey:
        return self.ended_ns, self.trace_id, self.span_id

    @property
    def ended_epoch_seconds(self) -> int:
        return self.ended_ns // NANOSECONDS

    @property
    def amounts(self) -> tuple[int, int, int, int, int]:
        """One figure for each of `BILLED_MEASURES`, in that order."""
        tokens_in, tokens_out = self.input_tokens, self.output_tokens
        return self.cost_nano_usd, tokens_in + tokens_out, tokens_in, tokens_out, self.requests

    @property
    def figures(self) -> Figures:
        refused, source = self.outcome == "refused", self.cost_source
        return (
            self.requests,
            1 if refused else 0,
            1 if source == "unpriced" and self.requests else 0,
            self.input_tokens,
            self.output_tokens,
            self.cost_nano_usd,
            self.cost_nano_usd if source == "estimated" else 0,
        )


def label_columns(labels: Mapping[str, str]) -> LabelColumns:
    others = labels.keys() - _STANDARD
    text = _json_object(tuple([(name, labels[name]) for name in others])) if others else ""
    return (*map(labels.get, STANDARD_LABELS, _BLANKS), text)


def labels_from(columns: Sequence[str]) -> dict[str, str]:
    labels = {name: value for name, value in zip(STANDARD_LABELS, columns, strict=False) if value}
    return labels | _parsed_object(columns[-1]) if columns[-1] else labels


@lru_cache(4096)
def _json_object(pairs: tuple[tuple[str, str], ...]) -> str:
    return json.dumps(dict(sorted(pairs)), ensure_ascii=False, separators=(",", ":"))


@lru_cache(4096)
def _parsed_object(text: str) -> dict[str, str]:
    return dict(json.loads(text))


def lock_ledger(conn: Connection, *, alone: bool) -> None:
    """Take this before writing to the ledger. Whoever must see all others' rows takes it alone."""
    lock(conn, "ledger", shared=not alone)


def insert_entries(conn: Connection, rows: Sequence[tuple[Any, ...]]) -> set[EntryKey]:
    """Insert rows made by `to_row`, sorted, and return the keys of those that were new."""
    return set(map(tuple, insert_new(conn, calls, _COLUMNS, rows, returning=_KEY_NAMES)))


def stop_counting(conn: Connection, stored: Sequence[Entry]) -> set[EntryKey]:
    """Returns the keys of those that were still counted: another replica may have been first."""
    rows = sorted(to_row(e, e.figures, label_columns(e.labels), (None,) * 3) for e in stored)
    action = "DO UPDATE SET counted = false WHERE calls.counted"
    return set(map(tuple, write_rows(conn, calls, _COLUMNS, rows, action, _KEY_NAMES)))


def to_row(
    entry: Entry,
    figures: Figures,
    labels: LabelColumns,
    twin_keys: tuple[int | None, ...],
) -> tuple[Any, ...]:
    return (
        entry.ended_ns,
        entry.trace_id,
        entry.span_id,
        entry.counted,
        *figures,
        *labels,
        entry.run_id,
        entry.started_ns,
        entry.parent_span_id,
        entry.ours,
        entry.operation,
        entry.outcome,
        entry.cost_source,
        entry.cache_read_tokens,
        entry.cache_write_tokens,
        entry.reasoning_tokens,
        entry.output_limit,
        entry.response_model,
        entry.response_id,
        entry.error_type,
        entry.rule,
        entry.action,
        entry.cause,
        entry.shape,
        entry.from_sdk,
        *twin_keys,
    )


def from_row(row: Sequence[Any]) -> Entry:
    # By position: several times quicker than by name, and audits read a whole day.
    values = tuple(row)
    requests, _, _, input_tokens, output_tokens, cost_nano_usd, _ = values[4:11]
    fields: tuple[Any, ...] = (
        *values[:3],
        values[20],
        labels_from(values[11:20]),
        *values[21:26],
        requests,
        input_tokens,
        output_tokens,
        *values[27:31],
        cost_nano_usd,
        values[26],
        *values[31:39],
        values[3],
    )
    return Entry(*fields)


def read_entries(
    conn: Connection,
    since: float | None = None,
    until: float | None = None,
    *,
    after: EntryKey | None = None,
    limit: int = 5000,
    offset: int = 0,
    run_id: str | None = None,
) -> list[Entry]:
    """One page of the counted entries that ended in [since, until), epoch seconds, oldest first.

    For the next page, pass the last entry's `key` as `after`.
    """
    where: list[ColumnElement[bool]] = [calls.c.counted]
    if after is not None:
        where.append(tuple_(*_KEY) > after)
    elif since is not None:
        where.append(calls.c.ended_ns >= to_nanoseconds(since))
    if until is not None:
        where.append(calls.c.ended_ns < to_nanoseconds(until))
    if run_id is not None:
        where.append(calls.c.run_id == run_id)
    query = select(calls).where(*where).order_by(*_KEY).limit(limit).offset(offset)
    return [from_row(row) for row in conn.execute(query).all()]


def iter_entries(
    conn: Connection,
    since: float | None = None,
    until: float | None = None,
) -> Iterator[Entry]:
    """Every page of `read_entries`, in bounded memory."""
    after = None
    while page := read_entries(conn, since, until, after=after, limit=1000):
        yield from page
        after = page[-1].key


def to_nanoseconds(epoch_seconds: float) -> int:
    """Exact to the microsecond, and within what the column can hold."""
    return min(max(round(epoch_seconds * 1_000_000) * 1000, 0), 2**63 - 1)
