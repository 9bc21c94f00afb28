"""Decides which of several reports of one call is counted.

Twins have the same model and tokens, and either the same response id, or are parent and child
with ids that don't differ. Some frameworks' tracers record no id, make no parent, and may see no
usage; all that ties their span to ours or to an SDK's is that it lies around it in time.
"""

from __future__ import annotations

import re
from bisect import bisect_right, insort
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter

from sqlalchemy import Connection

from spendfuse_collector.store.entries import Entry, EntryKey
from spendfuse_collector.store.twins import (
    MAX_GAP_NS,
    MAX_NESTING_GAP_NS,
    TwinKeys,
    find_possible_twins,
    is_inner,
    may_nest,
    twin_keys,
)

_SNAPSHOT = re.compile(r"[-@](\d{4}-?\d\d-?\d\d|\d{3,4}|latest)$")
_MAX_CHAIN = 3
_LOOKUP_ENTRIES = 2048  # SQLite takes 32,766 parameters
_START = attrgetter("started_ns")
_IN_ORDER = attrgetter("ended_ns", "span_id")
_TOKENS = attrgetter("input_tokens", "output_tokens")


@dataclass(eq=False, slots=True)
class _Call:
    reports: list[Entry]
    response_id: str | None


def stored_relatives(
    conn: Connection, entries: Sequence[Entry], keys: Sequence[TwinKeys]
) -> list[Entry]:
    """The possible twins of the entries, and theirs in turn: three may report one call."""
    found: dict[EntryKey, Entry] = {}
    for step in range(_MAX_CHAIN):
        fresh = {e.key: e for e in find_possible_twins(conn, entries, keys) if e.key not in found}
        found |= fresh
        # One that isn't counted leads on to the report that is. One that nests may be taken
        # already, but asking that at every step would walk through all of a busy ledger.
        onward = [e for e in fresh.values() if not e.counted or (step == 0 and may_nest(e))]
        entries = onward[:_LOOKUP_ENTRIES]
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

    def stands_for_unpaired_call(entry: Entry) -> bool:
        reports = call.reports if (call := call_of.get(id(entry))) else [entry]
        return reports[0] is entry and len(set(map(is_inner, reports))) == 1

    entries = sorted(entries, key=_IN_ORDER)
    for pair in _related_pairs([entry for entry in entries if entry.requests]):
        join(*pair)
    if any(map(is_inner, entries)):
        for kind in (_TOKENS, _any_tokens):
            unpaired = [e for e in entries if may_nest(e) and stands_for_unpaired_call(e)]
            for pair in _nested_pairs(unpaired, kind):
                join(*pair)
    found = []
    for call in dict.fromkeys(call_of.values()):
        counted = sorted((entry for entry in call.reports if entry.counted), key=_merit)
        # Each of our own spans is a call, whatever id a server gave it.
        found += [entry for entry in counted[:-1] if not entry.ours]
    return found


def _related_pairs(entries: list[Entry]) -> Iterator[tuple[Entry, Entry]]:
    latest: dict[tuple[str, int, int], list[Entry]] = {}
    for entry in entries:
        if entry.response_id:
            key = (entry.response_id, entry.input_tokens, entry.output_tokens)
            if same := latest.setdefault(key, []):
                yield from ((other, entry) for other in same[-_MAX_CHAIN:] if _alike(other, entry))
            same.append(entry)
    # A parent stands for one child at most: two children are two requests.
    single = {(entry.trace_id, entry.span_id): entry for entry in entries}
    for entry in entries:
        parent = single.get((entry.trace_id, entry.parent_span_id))
        if parent and _alike(parent, entry) and _ids_agree(parent, entry):
            del single[entry.trace_id, entry.parent_span_id]
            yield parent, entry


def _nested_pairs(
    entries: list[Entry], kind: Callable[[Entry], Hashable]
) -> Iterator[tuple[Entry, Entry]]:
    """Each outer span takes the earliest inner one of its kind inside it, which pairs the most."""
    waiting: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        inner = waiting.setdefault(kind(entry), [])
        if is_inner(entry):
            insort(inner, entry, key=_START)
            continue
        for index in range(bisect_right(inner, entry.started_ns, key=_START), len(inner)):
            if _encloses(entry, inner[index]):
                yield entry, inner.pop(index)
                break


def _any_tokens(entry: Entry) -> Hashable:
    """One kind for all inner spans and the outer ones that have no usage."""
    return is_inner(entry) or _TOKENS(entry) == (0, 0)


def _encloses(outer: Entry, inner: Entry) -> bool:
    service = outer.labels.get("service", "")
    return (
        0 < outer.ended_ns - inner.ended_ns <= MAX_NESTING_GAP_NS
        # Where OpenTelemetry knows no name for a service, Spendfuse takes its script's.
        and (service == inner.labels.get("service", "") or service.startswith("unknown_service"))
        and _same_model(outer, inner)
    )


def _ids_agree(one: Entry | _Call, other: Entry | _Call) -> bool:
    return not one.response_id or not other.response_id or one.response_id == other.response_id


def _alike(one: Entry, other: Entry) -> bool:
    is_near = abs(one.ended_ns - other.ended_ns) <= MAX_GAP_NS
    return is_near and _TOKENS(one) == _TOKENS(other) and _same_model(one, other)


def _same_model(one: Entry, other: Entry) -> bool:
    """One sender names the model that was asked for, another the snapshot that answered."""
    first, second = (
        _model_names(e.labels.get("model", ""), e.response_model) for e in (one, other)
    )
    return not first.isdisjoint(second)


@lru_cache(1024)
def _model_names(asked: str, answered: str | None) -> frozenset[str]:
    names = (asked, answered or asked)
    return frozenset(_SNAPSHOT.sub("", name.lower().rpartition("/")[2]) for name in names)


def _merit(entry: Entry) -> tuple[object, ...]:
    """The same in any order of arrival."""
    return (
        entry.ours,
        entry.input_tokens > 0,
        entry.cost_source != "unpriced",
        "tenant" in entry.labels,
        entry.cache_read_tokens + entry.cache_write_tokens,
        len(entry.labels),
        entry.key,
    )
