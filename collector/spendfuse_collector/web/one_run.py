"""One run: its cost by stage, how its input grew, and each call."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fastapi import HTTPException, Response
from sqlalchemy import Connection

from spendfuse_collector.reports.runs import find_run, run_calls
from spendfuse_collector.reports.spend import Totals
from spendfuse_collector.store.entries import Entry
from spendfuse_collector.web.charts import MOST_SERIES, Chart, bar_chart
from spendfuse_collector.web.figures import add_up
from spendfuse_collector.web.pages import ReadPage, page_router
from spendfuse_collector.web.paging import PageNumber, Paging

router = page_router()

_PAGE_SIZE = 200
_MOST_SUMMED_CALLS = 5000


@router.get("/runs/{run_id:path}")
async def one_run(page: ReadPage, run_id: str, number: PageNumber = 1) -> Response:
    context = await page.db.read(_read, run_id, Paging(number, _PAGE_SIZE))
    return await page.show("one_run.html", **context)


def _read(conn: Connection, run_id: str, paging: Paging) -> dict[str, Any]:
    run = find_run(conn, run_id)
    if run is None:
        raise HTTPException(
            404, "No run has this id. Its calls may not have arrived yet, or be past retention."
        )
    summed = run_calls(conn, run, _MOST_SUMMED_CALLS + 1)
    is_partial = len(summed) > _MOST_SUMMED_CALLS
    if is_partial:
        calls = paging.listing(run_calls(conn, run, paging.limit, paging.offset))
    else:
        calls = paging.listing(summed[paging.offset :])
    stages = _by_stage(summed[:_MOST_SUMMED_CALLS])
    return {
        "run": run,
        "stages": stages,
        "summed_calls": _MOST_SUMMED_CALLS if is_partial else None,
        "calls": calls,
        "calls_before": paging.offset,
        "chart": _input_growth(calls.rows, paging.offset, list(stages)[:MOST_SERIES]),
    }


def _by_stage(calls: Sequence[Entry]) -> dict[str, Totals]:
    """Dearest first."""
    figures = defaultdict(list)
    for call in calls:
        figures[call.labels.get("stage", "")].append(call.figures)
    stages = {stage: add_up(rows) for stage, rows in figures.items()}
    return dict(sorted(stages.items(), key=lambda stage: -stage[1].nano_usd))


def _input_growth(calls: Sequence[Entry], calls_before: int, stages: Sequence[str]) -> Chart:
    amounts: dict[str | None, list[int]] = {stage: [0] * len(calls) for stage in stages}
    for place, call in enumerate(calls):
        stage = call.labels.get("stage", "")
        row = amounts.setdefault(stage if stage in stages else None, [0] * len(calls))
        row[place] = call.input_tokens
    numbers = range(calls_before + 1, calls_before + len(calls) + 1)
    return bar_chart("count", [(str(number), f"Call {number}") for number in numbers], amounts)
