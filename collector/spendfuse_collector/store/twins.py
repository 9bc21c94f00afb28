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

# A framework's span ends within this of the SDK's span inside it.
MAX_NESTING_GAP_NS = 2 * NANOSECONDS
_NESTING_STRETCH_NS = 8 * MAX_NESTING_GAP_NS

# By response id; by trace, for a parent and child; by tokens alone, for an SDK's span and a
# framework's around it. None where a call can have no such twin.
TwinKeys = tuple[int | None, int | None, int | None]


def twin_keys(entry: Entry) -> TwinKeys:
    if not entry.requests:
        return None, None, None
    base = entry.ended_ns // _STRETCH_NS * _STRETCH + entry.ours
    tokens = (entry.input_tokens * 65_599 + entry.output_tokens) & 0xFFFFFFFF
    response_key = nesting_key = None
    if entry.response_id:
        response_key = base + 2 * crc32(entry.response_id.encode(), tokens)
    if may_nest(entry):
        nesting_key = entry.ended_ns // _NESTING_STRETCH_NS * _STRETCH + 2 * tokens + entry.from_sdk
    return response_key, base + 2 * crc32(entry.trace_id, tokens), nesting_key


def may_nest(entry: Entry) -> bool:
    """Whether it is an SDK's span, or a framework's that has no id to be matched by."""
    return entry.input_tokens > 0 and (entry.from_sdk or not (entry.ours or entry.response_id))


def find_possible_twins(
    conn: Connection, entries: Sequence[Entry], keys: Sequence[TwinKeys]
) -> list[Entry]:
    """Stored entries, counted or not, that may be twins of these. Some may be these themselves."""
    by_response: list[int] = []
    by_family: list[int] = []
    by_nesting: list[int] = []
    for entry, (response_key, family_key, nesting_key) in zip(entries, keys, strict=True):
        if family_key is not None:
            for step in _steps(entry.ended_ns, (-1,) if entry.ours else (0, 1)):
                by_family.append(family_key + step)
                if response_key is not None:
                    by_response.append(response_key + step)
        if nesting_key is not None:
            steps = _steps(entry.ended_ns, (0,), _NESTING_STRETCH_NS, MAX_NESTING_GAP_NS)
            by_nesting += [(nesting_key ^ 1) + step for step in steps]
    # Most batches have no twin, which the indexes alone can tell.
    offers = [
        (calls.c.response_key, by_response),
        (calls.c.family_key, by_family),
        (calls.c.nesting_key, by_nesting),
    ]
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
        is_among(conn, calls.c.nesting_key, present),
    )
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
