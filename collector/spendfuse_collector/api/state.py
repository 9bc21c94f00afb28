"""The long poll on which programs get their rules, kills and recalls, and the rules' status."""

import asyncio
import contextlib
from typing import Any
from urllib.parse import parse_qsl

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError

from spendfuse.wire.state import HOLD_SECONDS, STATE_PATH, State
from spendfuse_collector.api.auth import App, CollectorDep, Read, collector_of
from spendfuse_collector.control.feed import Feed, Report
from spendfuse_collector.control.jobs import refresh
from spendfuse_collector.control.live_rules import LiveRules, digest_of
from spendfuse_collector.store.actions import storable

router = APIRouter()


class Poll(BaseModel):
    process: str = Field("", max_length=300)
    service: str = ""
    applied: int = Field(0, ge=0, lt=2**62)
    seen: str = ""  # the ETag of the last answer


class RulesStatus(BaseModel):
    digest: str
    rules: dict[str, Any]
    receivers: list[str]
    problem: str | None


@router.get(
    STATE_PATH, response_model=State, responses={204: {"description": "Nothing has changed."}}
)
async def poll_state(request: Request, _: App) -> Response:
    """The state as soon as it differs from the one seen. Programs call this by themselves."""
    # Read by hand: after a kill the whole fleet asks at once, and FastAPI's way doubles the cost.
    collector, poll = await collector_of(request), _read_poll(request)
    feed, process, applied, seen = (
        collector.part(Feed),
        storable(poll.process),
        poll.applied,
        poll.seen,
    )
    if feed.snapshot is None or applied > feed.snapshot.version:
        # Another replica was quicker. An answer from before would undo a kill.
        await refresh(collector)
    if collector.stopping.is_set():
        raise HTTPException(503, "the collector is shutting down", {"Retry-After": "1"})
    if process:
        feed.report(process, Report(storable(poll.service[:200]), applied))
    unchanged = seen == feed.snapshot_for(process).tag
    if unchanged and not await _still_there_after_waiting(request, feed.next_change(process)):
        if process:
            feed.report(process, None)
        return Response(status_code=204)
    snapshot = feed.snapshot_for(process)
    if seen == snapshot.tag:
        return Response(status_code=204, headers={"Cache-Control": "no-store"})
    headers = {"ETag": f'"{snapshot.tag}"', "Cache-Control": "no-store"}
    return Response(snapshot.body, media_type="application/json", headers=headers)


@router.get("/v1/rules")
async def show_rules(collector: CollectorDep, _: Read) -> RulesStatus:
    """The rules in force, and why this replica's file was not taken, if it was not."""
    return RulesStatus(
        digest=digest_of(collector.rules),
        rules=collector.rules.to_wire(),
        receivers=list(collector.rules.receivers),
        problem=collector.part(LiveRules).problem,
    )


def _read_poll(request: Request) -> Poll:
    try:
        return Poll.model_validate(dict(parse_qsl(request.scope["query_string"].decode("latin-1"))))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


async def _still_there_after_waiting(request: Request, change: asyncio.Future[None]) -> bool:
    async def notice_hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        if not change.done():
            change.set_result(None)

    watching = asyncio.create_task(notice_hang_up())
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HOLD_SECONDS):
                await change
        return not watching.done()
    finally:
        watching.cancel()
