"""A chart's figures, which static/charts.js draws and the page also lists as a table."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from spendfuse.rules.measures import NANO_PER_USD
from spendfuse_collector.web import figures

# As many as can be told apart; static/frame.css has a colour for each, and one for the rest.
MOST_SERIES = 6

Unit = Literal["usd", "count"]


@dataclass(frozen=True)
class Series:
    name: str
    label_value: str | None  # None for the rest, taken together
    color: str
    total: str
    values: list[float]
    texts: list[str]


@dataclass(frozen=True)
class Chart:
    unit: Unit
    ticks: list[str]
    titles: list[str]
    series: list[Series]
    totals: list[str]

    def as_json(self) -> str:
        return json.dumps(self, default=vars, separators=(",", ":"))


def bar_chart(
    unit: Unit, bars: Sequence[tuple[str, str]], amounts: Mapping[str | None, Sequence[int]]
) -> Chart:
    """Each bar has a short name and a full one.

    `amounts` has a figure for each bar, by label value; the key None stands for all the rest.
    """
    word, scale = (figures.usd, NANO_PER_USD) if unit == "usd" else (figures.count, 1)
    series = [
        Series(
            name="All others" if value is None else value or "(none)",
            label_value=value,
            color="other" if value is None else str(place),
            total=word(sum(row)),
            values=[amount / scale for amount in row],
            texts=[word(amount) if amount else "" for amount in row],
        )
        for place, (value, row) in enumerate(amounts.items())
    ]
    totals = [word(sum(column)) for column in zip(*amounts.values(), strict=True)]
    return Chart(unit, [tick for tick, _ in bars], [title for _, title in bars], series, totals)
