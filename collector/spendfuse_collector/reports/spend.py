"""Spend by any labels and by calendar period."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from operator import add
from typing import Any, NamedTuple

from sqlalchemy import Connection

from spendfuse.rules.labels import BUILT_IN_LABELS, read_label
from spendfuse.rules.matching import literal, matches
from spendfuse.rules.measures import usd_text
from spendfuse.rules.model import RuleSet
from spendfuse.rules.problems import unknown
from spendfuse.rules.windows import Window, window_bounds
from spendfuse_collector.store.totals import has_label, recent_labels, sum_calls

PERIODS: tuple[Window, ...] = ("hour", "day", "week", "month")

# For each label, the value or values wanted. "" stands for a missing label.
Filters = Mapping[str, str | Sequence[str]]


class Totals(NamedTuple):
    calls: int = 0
    refused: int = 0
    unpriced: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    nano_usd: int = 0
    estimated_nano_usd: int = 0  # part of `nano_usd`

    @property
    def amounts(self) -> tuple[int, int, int, int, int]:
        """One figure for each of `BILLED_MEASURES`, in that order."""
        tokens_in, tokens_out = self.input_tokens, self.output_tokens
        return self.nano_usd, tokens_in + tokens_out, tokens_in, tokens_out, self.calls

    def to_json(self) -> dict[str, int | str]:
        return {
            "calls": self.calls,
            "refused": self.refused,
            "unpriced": self.unpriced,
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "usd": usd_text(self.nano_usd),
            "estimated_usd": usd_text(self.estimated_nano_usd),
        }


class SpendRow(NamedTuple):
    labels: dict[str, str]  # "" for a missing label
    start: int | None  # of the period, in epoch seconds
    totals: Totals


def spend(
    conn: Connection,
    rules: RuleSet,
    by: Sequence[str] = (),
    since: float | None = None,
    until: float | None = None,
    *,
    where: Filters | None = None,
    match: Mapping[str, tuple[str, ...]] | None = None,
    limit: int | None = None,
    check_labels: bool = True,
) -> list[SpendRow]:
    """Totals of the calls that ended in [since, until), in order of time, then dearest first.

    `by` names labels and at most one of `PERIODS`; with none there is exactly one row. `where`
    holds exact values and `match` a rule's globs. Raises ValueError for what can't be asked.
    """
    periods = [period for period in PERIODS if period in by]
    if len(periods) > 1:
        raise ValueError(f"group by one period only, not by {' and '.join(periods)}")
    names = [name for name in dict.fromkeys(by) if name not in periods]
    exact = exact_values(where)
    if check_labels:
        check_label_names(conn, rules, [*names, *exact])
    globs = _move_plain_values(match or {}, exact)

    @cache
    def period_start(at: float) -> int:
        return window_bounds(periods[0], rules.timezone, at)[0]

    # SQL's globs differ from ours, so labels that have one are grouped by, and matched here.
    grouped = [*names, *(name for name in globs if name not in names)]
    start_of = period_start if periods else None
    is_final = not periods and not globs
    sums: dict[tuple[Any, ...], Sequence[int]] = {}
    for row in sum_calls(conn, grouped, exact, since, until, start_of, limit if is_final else None):
        start, row = (period_start(row[0]), row[1:]) if periods else (None, tuple(row))
        if not globs or matches(globs, dict(zip(grouped, row, strict=False))):
            key, figures = (start, *row[: len(names)]), row[len(grouped) :]
            sums[key] = tuple(map(add, sums[key], figures)) if key in sums else figures
    ranked = sorted(sums.items(), key=_rank)
    rows = [
        SpendRow(dict(zip(names, key[1:], strict=True)), key[0], Totals._make(figures))
        for key, figures in ranked
        if any(figures)
    ]
    return rows[:limit] if rows or by else [SpendRow({}, None, Totals())]


def _rank(item: tuple[tuple[Any, ...], Sequence[int]]) -> tuple[Any, ...]:
    key, (calls, *_, nano_usd, _) = item
    return key[0], -nano_usd, -calls, key


def total(
    conn: Connection,
    rules: RuleSet,
    since: float | None = None,
    until: float | None = None,
    **options: Any,
) -> Totals:
    """The one row of `spend` with no `by`."""
    return spend(conn, rules, (), since, until, **options)[0].totals


def label_names(conn: Connection, rules: RuleSet) -> list[str]:
    """The built-in labels, then those that the rules declare or recent calls have had."""
    others = (rules.label_keys().keys() | recent_labels(conn)).difference(BUILT_IN_LABELS)
    return [*BUILT_IN_LABELS, *sorted(others)]


def check_label_names(conn: Connection, rules: RuleSet, names: Iterable[str]) -> None:
    """Raise ValueError for a label that no call has ever had: a typo would report nothing."""
    for name in names:
        is_declared = name in BUILT_IN_LABELS or name in rules.label_keys()
        if not is_declared and not has_label(conn, read_label(name)):
            raise ValueError(unknown("label", name, [*label_names(conn, rules), *PERIODS]))


def exact_values(where: Filters | None) -> dict[str, Sequence[str]]:
    return {name: [v] if isinstance(v, str) else v for name, v in (where or {}).items()}


def _move_plain_values(
    match: Mapping[str, tuple[str, ...]], exact: dict[str, Sequence[str]]
) -> dict[str, tuple[str, ...]]:
    """Move to `exact` the labels that have no wildcard, and return the rest."""
    globs = {}
    for name, values in match.items():
        if name in exact or any(literal(value) != value for value in values):
            globs[name] = values
        else:
            exact[name] = values
    return globs
