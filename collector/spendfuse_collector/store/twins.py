"""The keys under which a call's twin is looked for in the ledger.

A key is the stretch of time in which a call ended, a hash, and one bit for its side. Time comes
first so that an index grows at its end. The bit spares our own calls from finding each other.
"""

from __future__ import annotations

from collections.abc import Sequence
from zlib import crc32

from sqlalchemy import ColumnElement, Connection, or_, select

from spendfuse_collector.store.dialect import is_among, present_values
from spendfuse_collector.store.entries import NANOSECONDS, Entry, from_row
from spendfuse_collector.store.tables.ledger import calls

# Twins end within this of each other.
MAX_GAP_NS = 600 * NANOSECONDS
_STRETCH_NS = 12 * MAX_GAP_NS
# An outer span ends within this of the inner one.
MAX_NESTING_GAP_NS = 2 * NANOSECONDS
_NESTING_STRETCH_NS = 4 * MAX_NESTING_GAP_NS
_STRETCH = 1 << 33

# By response id; by trace, for a parent and child; by tokens alone, for an inner and an outer
# span. None where a call can have no such twin.
TwinKeys = tuple[int | None, int | None, int | None]


def is_inner(entry: Entry) -> bool:
    """Made close to the request, so that a framework's tracer may have a span around it."""
    return entry.ours or entry.from_sdk


def may_nest(entry: Entry) -> bool:
    """Whether it is an inner span, or an outer one that has no id to be matched by."""
    return entry.ours or entry.from_sdk or not entry.response_id


def twin_keys(entry: Entry) -> TwinKeys:
    tokens = (entry.input_tokens * 65_599 + entry.output_tokens) & 0xFFFFFFFF
    response_key = family_key = nesting_key = None
    if entry.requests:
        base = entry.ended_ns // _STRETCH_NS * _STRETCH + entry.ours
        family_key = base + 2 * crc32(entry.trace_id, tokens)
        if entry.response_id:
            response_key = base + 2 * crc32(entry.response_id.encode(), tokens)
    if may_nest(entry):
        stretch = entry.ended_ns // _NESTING_STRETCH_NS * _STRETCH
        nesting_key = stretch + 2 * tokens + is_inner(entry)
    return response_key, family_key, nesting_key


def find_possible_twins(
    conn: Connection, entries: Sequence[Entry], keys: Sequence[TwinKeys]
) -> list[Entry]:
    """Stored entries, counted or not, that may be twins of these. Some may be these themselves."""
    by_response: list[int] = []
    by_family: list[int] = []
    by_nesting: set[int] = set()
    # An outer span without usage goes with an inner one of any tokens.
    open_stretches: set[int] = set()
    for entry, (response_key, family_key, nesting_key) in zip(entries, keys, strict=True):
        if family_key is not None:
            for step in _steps(entry.ended_ns, (-1,) if entry.ours else (0, 1)):
                by_family.append(family_key + step)
                if response_key is not None:
                    by_response.append(response_key + step)
        if nesting_key is not None:
            for step in _steps(entry.ended_ns, (0,), _NESTING_STRETCH_NS, MAX_NESTING_GAP_NS):
                key = nesting_key + step
                without_usage = key - key % _STRETCH
                if key == without_usage:
                    open_stretches.add(key)
                else:
                    by_nesting.update((key - 1, without_usage) if key & 1 else (key + 1,))

    # Most batches have no twin, which the indexes alone can tell.
    response, family, nesting = calls.c.response_key, calls.c.family_key, calls.c.nesting_key
    offers = [(response, by_response), (family, by_family), (nesting, list(by_nesting))]
    lookups: list[ColumnElement[bool]] = [
        nesting.between(first, first + _STRETCH - 1) & (nesting % 2 == 1)
        for first in open_stretches
    ]
    if present := list(present_values(conn, offers)):
        is_relative = or_(
            is_among(conn, calls.c.span_id, [entry.parent_span_id for entry in entries]),
            is_among(conn, calls.c.parent_span_id, [entry.span_id for entry in entries]),
        )
        lookups += [is_among(conn, column, present) for column in (response, nesting)]
        lookups.append(is_among(conn, family, present) & is_relative)
    return [from_row(row) for where in lookups for row in conn.execute(select(calls).where(where))]


def _steps(
    ended_ns: int, steps: tuple[int, ...], stretch_ns: int = _STRETCH_NS, gap_ns: int = MAX_GAP_NS
) -> tuple[int, ...]:
    """What to add to a key to get those of its twins: near an edge, in the next stretch too."""
    into_ns = ended_ns % stretch_ns
    if gap_ns <= into_ns < stretch_ns - gap_ns:
        return steps
    neighbour = -_STRETCH if into_ns < gap_ns else _STRETCH
    return (*steps, *(step + neighbour for step in steps))
