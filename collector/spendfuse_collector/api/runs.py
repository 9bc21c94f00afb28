"""The dearest runs, and one run's calls."""

from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query
from sqlalchemy import Connection

from spendfuse.rules.measures import usd_text
from spendfuse_collector.api.auth import CollectorDep, Read
from spendfuse_collector.api.queries import SelectionDep, bad_request
from spendfuse_collector.reports.runs import Run, dearest_runs, find_run, run_calls
from spendfuse_collector.reports.spend import check_label_names
from spendfuse_collector.reports.times import iso_time
from spendfuse_collector.store.entries import NANOSECONDS, Entry

router = APIRouter(tags=["reports"])

_Limit = Annotated[int, Query(ge=1, le=1000)]
_Offset = Annotated[int, Query(ge=0, le=10**9)]


@router.get("/v1/runs")
async def list_runs(
    collector: CollectorDep,
    _: Read,
    selection: SelectionDep,
    limit: _Limit = 100,
    offset: _Offset = 0,
) -> dict[str, Any]:
    """Runs, dearest first. Any other parameter filters by that label."""
    rules, where = collector.rules, selection.where

    def read(conn: Connection) -> list[Run]:
        check_label_names(conn, rules, where)
        since, until = selection.since, selection.until
        return dearest_runs(conn, since, until, where=where, limit=limit, offset=offset)

    with bad_request():
        return {"rows": [_run(run, rules.timezone) for run in await collector.db.read(read)]}


@router.get("/v1/runs/{run_id:path}", responses={404: {"description": "No such run."}})
async def get_run(
    collector: CollectorDep, _: Read, run_id: str, limit: _Limit = 1000, offset: _Offset = 0
) -> dict[str, Any]:
    """A run's totals, with its calls in `rows`, in the order in which they ended."""
    timezone = collector.rules.timezone

    def read(conn: Connection) -> dict[str, Any]:
        run = find_run(conn, run_id)
        if run is None:
            raise HTTPException(404, "there is no such run, or retention has removed it")
        calls = run_calls(conn, run, limit, offset)
        return _run(run, timezone) | {"rows": [_call(entry, timezone) for entry in calls]}

    return await collector.db.read(read)


def _run(run: Run, timezone: str) -> dict[str, Any]:
    return {
        "id": run.run_id,
        "started_at": iso_time(run.started_ns / NANOSECONDS, timezone),
        "ended_at": iso_time(run.ended_ns / NANOSECONDS, timezone),
        "labels": run.labels,
        "stopped_by": run.stopped_by,
        **run.totals.to_json(),
    }


def _call(entry: Entry, timezone: str) -> dict[str, Any]:
    return {
        "trace_id": entry.trace_id.hex(),
        "span_id": entry.span_id.hex(),
        "started_at": iso_time(entry.started_ns / NANOSECONDS, timezone),
        "ended_at": iso_time(entry.ended_ns / NANOSECONDS, timezone),
        "labels": entry.labels,
        "operation": entry.operation,
        "outcome": entry.outcome,
        "requests": entry.requests,
        "input_tokens": entry.input_tokens,
        "output_tokens": entry.output_tokens,
        "cache_read_tokens": entry.cache_read_tokens,
        "cache_write_tokens": entry.cache_write_tokens,
        "reasoning_tokens": entry.reasoning_tokens,
        "usd": None if entry.cost_source == "unpriced" else usd_text(entry.cost_nano_usd),
        "cost_source": entry.cost_source,
        "response_model": entry.response_model,
        "response_id": entry.response_id,
        "error_type": entry.error_type,
        "rule": entry.rule,
        "action": entry.action,
        "cause": entry.cause,
    }
