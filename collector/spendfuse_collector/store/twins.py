"""The keys under which a call's twin is looked for in the ledger.

A key is the stretch of time in which a call ended, a hash, and whether the call is ours. Time
comes first so that an index grows at its end; our own calls need look only for others'.
"""

from __future__ import annotations

from collections.abc import Sequence
from zlib import crc32

from sqlalchemy import Connection, or_, select

from spendfuse_collector.store.dialect import is_among, present_values
from spendfuse_collector.store.entries import NANOSECONDS, Entry, from_row
from spendfuse_collector.store.tables.ledger import calls

# Twins end within this of each other.
MAX_GAP_NS = 600 * NANOSECONDS
_STRETCH_NS = 12 * MAX_GAP_NS
_STRETCH = 1 << 33

# By response id, and by trace for a parent and child. None where a call can have no such twin.
TwinKeys = tuple[int | None, int | None]


def twin_keys(entry: Entry) -> TwinKeys:
    if not entry.requests:
        return None, None
    base = entry.ended_ns // _STRETCH_NS * _STRETCH + entry.ours
    tokens = (entry.input_tokens * 65_599 + entry.output_tokens) & 0xFFFFFFFF
    family_key = base + 2 * crc32(entry.trace_id, tokens)
    if entry.response_id is None:
        return None, family_key
    return base + 2 * crc32(entry.response_id.encode(), tokens), family_key


def find_possible_twins(
    conn: Connection, entries: Sequence[Entry], keys: Sequence[TwinKeys]
) -> list[Entry]:
    """Stored entries, counted or not, that may be twins of these. Some may be these themselves."""
    by_response: list[int] = []
    by_family: list[int] = []
    for entry, (response_key, family_key) in zip(entries, keys, strict=True):
        if family_key is not None:
            for step in _steps(entry):
                by_family.append(family_key + step)
                if response_key is not None:
                    by_response.append(response_key + step)
    # Most batches have no twin, which the indexes alone can tell.
    offers = [(calls.c.response_key, by_response), (calls.c.family_key, by_family)]
    present = list(present_values(conn, offers)) if by_family else []
    if not present:
        return []
    is_relative = or_(
        is_among(conn, calls.c.span_id, [entry.parent_span_id for entry in entries]),
        is_among(conn, calls.c.parent_span_id, [entry.span_id for entry in entries]),
    )
    lookups = (
        is_among(conn, calls.c.response_key, present),
        is_among(conn, calls.c.family_key, present) & is_relative,
    )
    return [from_row(row) for where in lookups for row in conn.execute(select(calls).where(where))]


def _steps(entry: Entry) -> tuple[int, ...]:
    """What to add to an entry's key to get each key that its twin may have."""
    steps = (-1,) if entry.ours else (0, 1)
    into_ns = entry.ended_ns % _STRETCH_NS
    if MAX_GAP_NS <= into_ns < _STRETCH_NS - MAX_GAP_NS:
        return steps
    neighbour = -_STRETCH if into_ns < MAX_GAP_NS else _STRETCH
    return (*steps, *(step + neighbour for step in steps))
