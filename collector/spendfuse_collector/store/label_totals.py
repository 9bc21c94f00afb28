"""The ledger's sums by labels, from which a new rule's accounts start."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from spendfuse_collector.store.entries import NANOSECONDS, labels_from
from spendfuse_collector.store.tables.ledger import STANDARD_LABELS, calls


class LabelTotal(NamedTuple):
    group: tuple[str, ...]  # sums with the same key labels are in one group, which comes whole
    labels: Mapping[str, str]
    used_at: int  # epoch seconds
    amounts: Sequence[int]  # in the order of `BILLED_MEASURES`


def label_totals(
    conn: Connection,
    key_labels: Sequence[str],
    other_labels: Sequence[str],
    since: int,
    until: int | None,
) -> Iterator[LabelTotal]:
    first = [name for name in STANDARD_LABELS if name in key_labels]
    names = first + [name for name in STANDARD_LABELS if name in other_labels and name not in first]
    by = [calls.c[name] for name in names]
    has_custom = not {*key_labels, *other_labels} <= set(STANDARD_LABELS)
    if has_custom:
        by.append(calls.c.other_labels)
    figures = (calls.c.nano_usd, calls.c.input_tokens, calls.c.output_tokens, calls.c.calls)
    query = (
        select(*by, func.max(calls.c.ended_ns), *map(func.sum, figures))
        .where(calls.c.counted, calls.c.ended_ns >= since * NANOSECONDS)
        .group_by(*by)
        .having(func.count() > 0)
        .order_by(*by[: len(first)])
    )
    if until is not None:
        query = query.where(calls.c.ended_ns < until * NANOSECONDS)
    blanks = ("",) * len(STANDARD_LABELS)
    for row in conn.execute(query.execution_options(yield_per=5000)):
        labels = {name: value for name, value in zip(names, row, strict=False) if value}
        if has_custom:
            labels |= labels_from((*blanks, row[len(names)]))
        ended_ns, cost, tokens_in, tokens_out, requests = map(int, row[len(by) :])
        amounts = (cost, tokens_in + tokens_out, tokens_in, tokens_out, requests)
        yield LabelTotal(tuple(row[: len(first)]), labels, ended_ns // NANOSECONDS, amounts)
