"""Routes of the kill switch."""

from typing import Annotated, Self

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, ConfigDict, Field, model_validator

from spendfuse.rules.matching import Match
from spendfuse.rules.reading import Seconds
from spendfuse_collector.api.auth import Admin, CollectorDep
from spendfuse_collector.api.origin import Origin
from spendfuse_collector.control.kills import LONGEST_REASON, KillStatus, kill, list_kills, resume

router = APIRouter()


class KillRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    match: Match = Field({}, description="A value, glob or list for each label, or for `run`.")
    all: bool = Field(False, strict=True, description="Stop everything.")
    reason: str = ""
    for_seconds: Seconds | None = Field(None, alias="for", description="Such as 90s, 1h or 7d.")

    @model_validator(mode="after")
    def _says_what_to_stop(self) -> Self:
        if self.match == {"all": ("true",)}:
            self.match, self.all = {}, True
        # A match that came out empty by mistake must not stop everything.
        if bool(self.match) == self.all:
            raise ValueError('give either `match`, such as {"tenant": "acme"}, or `"all": true`')
        return self


class Kills(BaseModel):
    rows: list[KillStatus]


@router.post("/v1/kills", status_code=201)
async def start_kill(
    body: KillRequest, collector: CollectorDep, origin: Origin, _: Admin
) -> KillStatus:
    """Refuse and cut the calls that match, in every process."""
    try:
        return await collector.db.write(
            kill,
            collector.rules,
            body.match,
            reason=body.reason,
            origin=origin,
            for_seconds=body.for_seconds,
        )
    except ValueError as error:
        raise HTTPException(422, str(error)) from None


@router.get("/v1/kills")
async def show_kills(collector: CollectorDep, _: Admin) -> Kills:
    """The kills in force, each with how many of the live processes have applied it."""
    return Kills(rows=await collector.db.read(list_kills, collector.rules))


@router.delete("/v1/kills/{kill_id}")
async def lift_kill(
    kill_id: str,
    collector: CollectorDep,
    origin: Origin,
    _: Admin,
    reason: Annotated[str, Query(max_length=LONGEST_REASON)] = "",
) -> KillStatus:
    """Lift a kill."""
    lifted = await collector.db.write(
        resume, collector.rules, kill_id, reason=reason, origin=origin
    )
    if lifted is None:
        raise HTTPException(404, "no kill with that id is in force")
    return lifted
