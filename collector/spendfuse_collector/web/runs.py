"""The dearest runs, and how the cost of runs is spread."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from fastapi import Response
from sqlalchemy import Connection

from spendfuse_collector.reports.runs import CostBin, cost_distribution, dearest_runs
from spendfuse_collector.web import figures
from spendfuse_collector.web.charts import Chart, bar_chart
from spendfuse_collector.web.pages import Page, ReadPage, page_router
from spendfuse_collector.web.paging import PageNumber, Paging
from spendfuse_collector.web.selection import select

router = page_router()

_PAGE_SIZE = 25
# Steps of 1, 2, 5 are about equally wide on a logarithmic axis.
_EDGES_NANO_USD = [step * 10**power for power in range(20) for step in (1, 2, 5)]


@router.get("/runs")
async def runs(page: ReadPage, number: PageNumber = 1) -> Response:
    return await page.show(
        "runs.html", **await page.db.read(_read, page, Paging(number, _PAGE_SIZE))
    )


def _read(conn: Connection, page: Page, paging: Paging) -> dict[str, Any]:
    selection = select(conn, page, of_runs=True)
    bounds, where = selection.period.bounds, selection.filters
    bins = cost_distribution(conn, *bounds, where=where)
    found = dearest_runs(conn, *bounds, where=where, limit=paging.limit, offset=paging.offset)
    return {
        "selection": selection,
        "runs": paging.listing(found),
        "count": sum(bin.runs for bin in bins),
        "ceilings": {percent: _ceiling(bins, percent) for percent in (50, 90, 99) if bins},
        "chart": _histogram(bins),
    }


def _ceiling(bins: Sequence[CostBin], percent: int) -> int:
    """A cost in nano-dollars that this share of the runs stay under; 0 if they cost nothing."""
    running = list(accumulate(bin.runs for bin in bins))
    reached = (
        bin for bin, runs in zip(bins, running, strict=True) if runs * 100 >= running[-1] * percent
    )
    bin = next(reached)
    return bin.high_nano_usd if bin.low_nano_usd else 0


def _histogram(bins: Sequence[CostBin]) -> Chart:
    paid = [bin for bin in bins if bin.low_nano_usd]
    bars, counts = [], []
    if free := sum(bin.runs for bin in bins if not bin.low_nano_usd):
        bars.append(("$0", "Free, refused or unpriced"))
        counts.append(free)
    for low, high in pairwise(_EDGES_NANO_USD):
        if paid and high > paid[0].low_nano_usd and low <= paid[-1].low_nano_usd:
            bars.append((f"<{figures.usd(high)}", f"{figures.usd(low)} to {figures.usd(high)}"))
            counts.append(sum(bin.runs for bin in paid if low <= bin.low_nano_usd < high))
    return bar_chart("count", bars, {"runs": counts})
