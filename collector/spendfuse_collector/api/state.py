"""The long poll on which programs get their rules, kills and recalls, and the rules' status."""

import asyncio
import contextlib
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BaseModel

from spendfuse.wire.state import HOLD_SECONDS, STATE_PATH, State
from spendfuse_collector.api.auth import App, CollectorDep, Read
from spendfuse_collector.control.feed import Feed, Report
from spendfuse_collector.control.jobs import refresh
from spendfuse_collector.control.live_rules import LiveRules, digest_of
from spendfuse_collector.store.actions import storable

router = APIRouter()


class RulesStatus(BaseModel):
    digest: str
    rules: dict[str, Any]
    receivers: list[str]
    problem: str | None


@router.get(
    STATE_PATH, response_model=State, responses={204: {"description": "Nothing has changed."}}
)
async def poll_state(
    request: Request,
    collector: CollectorDep,
    _: App,
    process: Annotated[str, Query(max_length=300)] = "",
    service: str = "",
    applied: Annotated[int, Query(ge=0, lt=2**62)] = 0,
    seen: Annotated[str, Query(description="The ETag of the last answer.")] = "",
) -> Response:
    """The state as soon as it differs from the one seen. Programs call this by themselves."""
    feed, process = collector.part(Feed), storable(process)
    if feed.snapshot is None or applied > feed.snapshot.version:
        # Another replica was quicker. An answer from before would undo a kill.
        await refresh(collector)
    assert feed.snapshot is not None
    if collector.stopping.is_set():
        raise HTTPException(503, "the collector is shutting down", {"Retry-After": "1"})
    if process:
        feed.report(process, Report(storable(service[:200]), applied))
    if seen == feed.snapshot.tag and not await _still_there_after_waiting(request, feed):
        if process:
            feed.report(process, None)
        return Response(status_code=204)
    snapshot = feed.snapshot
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


async def _still_there_after_waiting(request: Request, feed: Feed) -> bool:
    change = feed.next_change()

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
