"""The route of the log of kills, resumes, raises, releases and changes of rules."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel

from spendfuse_collector.api.auth import CollectorDep, Read
from spendfuse_collector.store.actions import Action, list_actions

router = APIRouter()


class Actions(BaseModel):
    rows: list[Action]


@router.get("/v1/actions")
async def show_actions(
    collector: CollectorDep,
    _: Read,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
) -> Actions:
    """Who stopped, resumed or changed what, and why. The newest first."""
    return Actions(rows=await collector.db.read(list_actions, limit, offset))
