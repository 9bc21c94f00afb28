"""Spend by label and time."""

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json
from sqlalchemy import Connection

from spendfuse.rules.model import RuleSet
from spendfuse_collector.api.auth import CollectorDep, Read
from spendfuse_collector.api.queries import Selection, SelectionDep, bad_request
from spendfuse_collector.budgets.leasing import ledger_gaps
from spendfuse_collector.reports.spend import PERIODS, spend
from spendfuse_collector.reports.times import iso_time

router = APIRouter(tags=["reports"])

MAX_GROUPS = 16


class Figures(BaseModel):
    """With a field for each label in `by` (null where it is missing), and for the period."""

    model_config = ConfigDict(extra="allow")

    calls: int = Field(description="Requests sent to providers.")
    refused: int
    unpriced: int = Field(description="Calls whose cost is not known, and not in `usd`.")
    input_tokens: int
    output_tokens: int
    usd: str
    estimated_usd: str = Field(description="The part of `usd` that is an estimate.")


class Missing(BaseModel):
    dropped_calls: int = Field(description="By programs whose spools were full.")
    lost_processes: int = Field(description="Gone silent; their last second may be missing.")


class Spend(BaseModel):
    rows: list[Figures]
    missing: Missing | None = Field(None, description="Present only if calls may be missing.")


@router.get("/v1/spend", response_model=Spend)
async def get_spend(
    collector: CollectorDep,
    _: Read,
    selection: SelectionDep,
    by: Annotated[
        list[str],
        Query(description="Labels, and one of hour, day, week and month, with commas between."),
    ] = [],  # noqa: B006
    limit: Annotated[int | None, Query(ge=1, le=10**9, description="The first rows.")] = None,
) -> Response:
    """In order of time, then dearest first. Any other parameter filters by that label."""
    names = list(dict.fromkeys(",".join(by).replace(",", " ").split()))
    if len(names) > MAX_GROUPS:
        raise HTTPException(400, f"`by` may name {MAX_GROUPS} labels")
    with bad_request():
        report = await collector.db.read(_report, collector.rules, names, selection, limit)
    return Response(report, media_type="application/json")


def _report(
    conn: Connection, rules: RuleSet, by: list[str], selection: Selection, limit: int | None
) -> bytes:
    since, until = selection.since, selection.until
    found = spend(conn, rules, by, since, until, where=selection.where, limit=limit)
    starts = {row.start for row in found}
    times = {start: iso_time(start, rules.timezone) for start in starts if start is not None}
    rows = [
        {name: times[start or 0] if name in PERIODS else labels[name] or None for name in by}
        | totals.to_json()
        for labels, start, totals in found
    ]
    report: dict[str, Any] = {"rows": rows}
    gaps = asdict(ledger_gaps(conn, since or 0))
    if any(gaps.values()):
        report["missing"] = gaps
    return to_json(report)
