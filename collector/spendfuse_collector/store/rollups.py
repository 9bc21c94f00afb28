"""Running totals of calls by time and by a few fixed sets of labels."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import Connection

from spendfuse_collector.store.days import quarter_of
from spendfuse_collector.store.dialect import upsert
from spendfuse_collector.store.entries import Entry, Figures, LabelColumns, label_columns
from spendfuse_collector.store.tables.ledger import LABEL_COLUMNS, OTHER_LABELS, TOTALS, rollups


class Cut(NamedTuple):
    """One way of summing calls: by these label columns, for each day or quarter of an hour."""

    number: int  # stored, so never reused
    columns: tuple[str, ...]
    daily: bool = True


_WORK = ("service", "provider", "model", "stage", "node")

QUARTERS = Cut(0, _WORK, daily=False)
CUSTOM = Cut(2, (OTHER_LABELS,))
# Smallest first: a report reads the first that has all its labels.
DAILY_CUTS = (
    Cut(1, _WORK),
    CUSTOM,
    Cut(3, ("tenant",)),
    Cut(4, (*_WORK, "tenant", OTHER_LABELS)),
    Cut(5, ("tenant", "user", "session")),
)
# What retention leaves of the calls that it removes: every label, so that every report stays.
ARCHIVE = Cut(9, LABEL_COLUMNS, daily=False)


class Counted(NamedTuple):
    """What one call adds to the rollups."""

    quarter: int
    day: int
    labels: LabelColumns
    packed: int

    @classmethod
    def of(cls, entry: Entry, day: int) -> Counted:
        return cls(
            quarter_of(entry.ended_ns), day, label_columns(entry.labels), pack(entry.figures)
        )


# All the figures side by side in one integer, so that a single addition sums them all.
_LANES = struct.Struct(f"<{len(TOTALS)}q")


def pack(figures: Figures) -> int:
    return int.from_bytes(_LANES.pack(*figures), "little")


def unpack(packed: int, sign: int) -> tuple[int, ...]:
    figures = _LANES.unpack(packed.to_bytes(_LANES.size, "little"))
    return figures if sign > 0 else tuple(-figure for figure in figures)


def add_to_rollups(
    conn: Connection,
    counted: Sequence[Counted],
    *,
    sign: int = 1,
    cuts: Iterable[Cut] = (QUARTERS, *DAILY_CUTS),
) -> None:
    """Add the calls, or with `sign=-1` take them back."""
    rows: list[tuple[Any, ...]] = []
    for cut in cuts:
        select, spread = _projections(cut)
        sums: dict[tuple[int, tuple[str, ...]], int] = {}
        daily, number = cut.daily, cut.number
        for quarter, day, labels, packed in counted:
            key = (day if daily else quarter, select(labels))
            sums[key] = sums.get(key, 0) + packed
        rows += [
            (number, start, _digest(values), *unpack(packed, sign), *spread((*values, "")))
            for (start, values), packed in sums.items()
        ]
    rows.sort()
    upsert(conn, rollups, _COLUMNS, rows, add=TOTALS)


_COLUMNS = ("cut", "start", "digest", *TOTALS, *LABEL_COLUMNS)
_Projection = Callable[[tuple[str, ...]], tuple[str, ...]]


@lru_cache
def _projections(cut: Cut) -> tuple[_Projection, _Projection]:
    """From all label columns to the cut's; and back, given its values and then a blank."""
    first, *rest = [LABEL_COLUMNS.index(name) for name in cut.columns]
    select: _Projection = itemgetter(first, *rest) if rest else itemgetter(slice(first, first + 1))
    back = [cut.columns.index(name) if name in cut.columns else -1 for name in LABEL_COLUMNS]
    return select, itemgetter(*back)


@lru_cache(8192)
def _digest(values: tuple[str, ...]) -> int:
    return int.from_bytes(blake2b("\0".join(values).encode(), digest_size=8).digest(), signed=True)
