"""The routes that read the ledger call by call: backtests and suggested rules."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from spendfuse.rules.model import RuleSet
from spendfuse.rules.problems import printable
from spendfuse.rules.reading import mistakes_in
from spendfuse_collector.api.auth import CollectorDep, Read
from spendfuse_collector.api.errors import RETRY_SOON
from spendfuse_collector.replay.backtest import Backtest, BacktestReport
from spendfuse_collector.replay.suggest import Suggestion, Survey
from spendfuse_collector.reports.times import parse_time
from spendfuse_collector.service import Collector
from spendfuse_collector.store.entries import Entry, read_entries

router = APIRouter()

_PAGE_ENTRIES = 1000
_TIME = "Such as 7d or 2027-01-31. Default: the whole ledger."


class BacktestRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rules: dict[str, Any] = Field(description="A rules file, as JSON.")
    since: str | None = Field(None, max_length=100, description=_TIME)
    until: str | None = Field(None, max_length=100, description=_TIME)


def _turn(_: Collector) -> asyncio.Lock:
    """One scan at a time, as each keeps a core busy that ingest may need."""
    return asyncio.Lock()


@router.post("/v1/backtest")
async def backtest(
    body: BacktestRequest, request: Request, collector: CollectorDep, _: Read
) -> BacktestReport:
    """What a rules file would have done to the ledger's calls. It changes nothing."""
    rules = await asyncio.to_thread(_read_rules, body.rules)
    period = _period(body.since, body.until, rules)
    trial = await asyncio.to_thread(Backtest, rules)
    await _scan(request, collector, *period, trial.add)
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
    await _scan(request, collector, *_period(since, until, collector.rules), survey.add)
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


async def _scan(
    request: Request,
    collector: Collector,
    since: float | None,
    until: float | None,
    take: Callable[[Sequence[Entry]], None],
) -> None:
    """Each page is a transaction of its own, and is worked on away from the event loop."""
    after = None
    async with collector.part(_turn):
        while True:
            if collector.stopping.is_set() or await request.is_disconnected():
                raise HTTPException(503, "the collector is stopping", RETRY_SOON)
            page = await collector.db.read(
                read_entries, since, until, after=after, limit=_PAGE_ENTRIES
            )
            await asyncio.to_thread(take, page)
            if len(page) < _PAGE_ENTRIES:
                return
            after = page[-1].key
