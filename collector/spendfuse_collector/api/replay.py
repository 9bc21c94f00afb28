"""The routes that read the ledger call by call: backtests and suggested rules."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from spendfuse.rules.model import RuleSet
from spendfuse.rules.problems import printable
from spendfuse.rules.reading import mistakes_in
from spendfuse_collector.api.auth import CollectorDep, Read
from spendfuse_collector.replay.backtest import Backtest, BacktestReport
from spendfuse_collector.replay.suggest import Suggestion, Survey
from spendfuse_collector.reports.scan import scan
from spendfuse_collector.reports.times import parse_time

router = APIRouter()

_TIME = "Such as 7d or 2027-01-31. Default: the whole ledger."


class BacktestRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rules: dict[str, Any] = Field(description="A rules file, as JSON.")
    since: str | None = Field(None, max_length=100, description=_TIME)
    until: str | None = Field(None, max_length=100, description=_TIME)


@router.post("/v1/backtest")
async def backtest(
    body: BacktestRequest, request: Request, collector: CollectorDep, _: Read
) -> BacktestReport:
    """What a rules file would have done to the ledger's calls. It changes nothing."""
    rules = await asyncio.to_thread(_read_rules, body.rules)
    period = _period(body.since, body.until, rules)
    trial = await asyncio.to_thread(Backtest, rules)
    await scan(collector, *period, trial.add, request.is_disconnected)
    return await asyncio.to_thread(trial.report)


@router.get("/v1/suggest")
async def suggest(
    request: Request,
    collector: CollectorDep,
    _: Read,
    since: Annotated[str | None, Query(max_length=100, description=_TIME)] = None,
    until: Annotated[str | None, Query(max_length=100, description=_TIME)] = None,
) -> Suggestion:
    """A rules file with headroom above real use, and the distribution behind each limit."""
    survey = Survey(collector.rules)
    period = _period(since, until, collector.rules)
    await scan(collector, *period, survey.add, request.is_disconnected)
    return await asyncio.to_thread(survey.report)


def _read_rules(written: dict[str, Any]) -> RuleSet:
    try:
        return RuleSet.from_wire(written)
    except ValidationError as error:
        place, message = mistakes_in(error)[0]
        raise HTTPException(422, printable(f"{'.'.join(map(str, place))}: {message}")) from None


def _period(
    since: str | None, until: str | None, rules: RuleSet
) -> tuple[float | None, float | None]:
    try:
        start, end = (parse_time(text, rules.timezone) if text else None for text in (since, until))
    except ValueError as error:
        raise HTTPException(400, printable(str(error))) from None
    if start is not None and end is not None and start >= end:
        raise HTTPException(400, "`since` must be before `until`")
    return start, end
