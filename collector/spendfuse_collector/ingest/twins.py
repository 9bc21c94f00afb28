"""Decides which of several reports of one call is counted.

Twins have the same model and tokens, and either the same response id, or are parent and child
with ids that don't differ. Some frameworks' tracers neither record the id nor make their span the
parent of the SDK's; there, the one span lies inside the other in time. Who is counted doesn't
depend on the order of arrival.
"""

from __future__ import annotations

import re
from bisect import bisect_right, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from sqlalchemy import Connection

from spendfuse_collector.store.entries import Entry, EntryKey
from spendfuse_collector.store.twins import (
    MAX_GAP_NS,
    MAX_NESTING_GAP_NS,
    TwinKeys,
    find_possible_twins,
    may_nest,
    twin_keys,
)

_SNAPSHOT = re.compile(r"[-@](\d{4}-?\d\d-?\d\d|\d{3,4}|latest)$")
_MAX_CHAIN = 4
_START = attrgetter("started_ns")
_IN_ORDER = attrgetter("ended_ns", "span_id")


@dataclass(eq=False, slots=True)
class _Call:
    reports: list[Entry]
    response_id: str | None


def stored_relatives(
    conn: Connection, entries: Sequence[Entry], keys: Sequence[TwinKeys]
) -> list[Entry]:
    """The possible twins of the entries, and theirs in turn: three may report one call."""
    found: dict[EntryKey, Entry] = {}
    for _ in range(_MAX_CHAIN):
        entries = [e for e in find_possible_twins(conn, entries, keys) if e.key not in found]
        found |= {entry.key: entry for entry in entries}
        # One that isn't counted leads on to the report that is; one that nests may be taken.
        entries = [entry for entry in entries if not entry.counted or may_nest(entry)]
        if not entries:
            break
        keys = [twin_keys(entry) for entry in entries]
    return list(found.values())


def surplus(entries: Sequence[Entry]) -> list[Entry]:
    """The counted entries that report a call which a better one among them reports too."""
    if all(entry.ours for entry in entries):
        return []
    call_of: dict[int, _Call] = {}

    def join(one: Entry, other: Entry) -> None:
        first, second = (
            call_of.setdefault(id(entry), _Call([entry], entry.response_id))
            for entry in (one, other)
        )
        if first is not second and _ids_agree(first, second):
            first.reports += second.reports
            first.response_id = first.response_id or second.response_id
            call_of.update(dict.fromkeys(map(id, second.reports), first))

    def is_unpaired(entry: Entry) -> bool:
        call = call_of.get(id(entry))
        return not call or all(report.from_sdk == entry.from_sdk for report in call.reports)

    entries = sorted((entry for entry in entries if entry.requests), key=_IN_ORDER)
    for pair in _pairs(entries):
        join(*pair)
    if any(entry.from_sdk for entry in entries):
        for pair in _nested_pairs([e for e in entries if may_nest(e) and is_unpaired(e)]):
            join(*pair)
    found = []
    for call in dict.fromkeys(call_of.values()):
        counted = sorted((entry for entry in call.reports if entry.counted), key=_merit)
        # Each of our own spans is a call, whatever id a server gave it.
        found += [entry for entry in counted[:-1] if not entry.ours]
    return found


def _pairs(entries: list[Entry]) -> Iterator[tuple[Entry, Entry]]:
    latest: dict[tuple[str, int, int], list[Entry]] = {}
    for entry in entries:
        if entry.response_id:
            same = latest.setdefault(
                (entry.response_id, entry.input_tokens, entry.output_tokens), []
            )
            if same:
                yield from ((other, entry) for other in same[-_MAX_CHAIN:] if _alike(other, entry))
            same.append(entry)
    # A parent stands for one child at most: two children are two requests.
    single = {(entry.trace_id, entry.span_id): entry for entry in entries}
    for entry in entries:
        parent = single.get((entry.trace_id, entry.parent_span_id))
        if parent and _alike(parent, entry) and _ids_agree(parent, entry):
            del single[entry.trace_id, entry.parent_span_id]
            yield parent, entry


def _nested_pairs(entries: list[Entry]) -> Iterator[tuple[Entry, Entry]]:
    """Each framework's span takes the earliest SDK's span inside it, which pairs the most."""
    waiting: dict[tuple[object, ...], list[Entry]] = {}
    for entry in entries:
        kind = (entry.labels.get("service"), entry.input_tokens, entry.output_tokens)
        inner = waiting.setdefault(kind, [])
        if entry.from_sdk:
            insort(inner, entry, key=_START)
            continue
        first = bisect_right(inner, entry.started_ns, key=_START)
        for index in range(first, len(inner)):
            gap_ns = entry.ended_ns - inner[index].ended_ns
            if 0 < gap_ns <= MAX_NESTING_GAP_NS and _alike(entry, inner[index]):
                yield entry, inner.pop(index)
                break


def _ids_agree(one: Entry | _Call, other: Entry | _Call) -> bool:
    return not one.response_id or not other.response_id or one.response_id == other.response_id


def _alike(one: Entry, other: Entry) -> bool:
    return (
        (one.input_tokens, one.output_tokens) == (other.input_tokens, other.output_tokens)
        and abs(one.ended_ns - other.ended_ns) <= MAX_GAP_NS
        and not _models(one).isdisjoint(_models(other))
    )


def _models(entry: Entry) -> set[str]:
    """One sender names the model that was asked for, another the snapshot that answered."""
    given = {entry.labels.get("model", ""), entry.response_model or entry.labels.get("model", "")}
    return {_SNAPSHOT.sub("", name.lower().rpartition("/")[2]) for name in given}


def _merit(entry: Entry) -> tuple[object, ...]:
    priced = entry.cost_source != "unpriced"
    cached = entry.cache_read_tokens + entry.cache_write_tokens
    return entry.ours, priced, "tenant" in entry.labels, cached, len(entry.labels), entry.key
