"""Routes that list alerts, and that start and end silences."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, ConfigDict, Field

from spendfuse.rules.problems import unknown
from spendfuse.rules.reading import Seconds
from spendfuse_collector.alerts.history import AlertSummary, list_alerts
from spendfuse_collector.alerts.silences import Silence, end_silence, list_silences, silence
from spendfuse_collector.alerts.wording import rule_named
from spendfuse_collector.api.auth import Admin, CollectorDep, Read
from spendfuse_collector.api.origin import Origin

router = APIRouter()


class Alerts(BaseModel):
    rows: list[AlertSummary]


class Silences(BaseModel):
    rows: list[Silence]


class SilenceRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    receiver: str
    rule: str
    key: dict[str, Annotated[str, Field(max_length=1000)]] = Field(
        {}, description="One account's labels. Default: the whole rule."
    )
    for_seconds: Seconds = Field(alias="for", gt=0, description="Such as 30m, 8h or 7d.")


@router.get("/v1/alerts")
async def show_alerts(
    collector: CollectorDep,
    _: Read,
    rule: str | None = None,
    kind: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> Alerts:
    """The newest first, each with how its delivery to each receiver went."""
    rules = collector.rules
    rows = await collector.db.read(list_alerts, rules, limit, offset, rule=rule, kind=kind)
    return Alerts(rows=rows)


@router.get("/v1/silences")
async def show_silences(collector: CollectorDep, _: Read) -> Silences:
    """The silences in force."""
    return Silences(rows=await collector.db.read(list_silences))


@router.post("/v1/silences", status_code=201)
async def start_silence(
    body: SilenceRequest, collector: CollectorDep, origin: Origin, _: Admin
) -> Silence:
    """Keep the alerts of a rule, or of one of its accounts, from one receiver for a while."""
    rules = collector.rules
    if body.receiver not in rules.receivers:
        raise HTTPException(422, unknown("receiver", body.receiver, list(rules.receivers)))
    if (rule := rule_named(rules, body.rule)) is None:
        raise HTTPException(422, unknown("rule", body.rule, [rule.name for rule in rules.rules]))
    labels = () if rule.is_local else rule.key_labels
    if body.key and body.key.keys() != set(labels):
        wanted = f"takes {', '.join(labels)}" if labels else "must be left out"
        raise HTTPException(422, f"for the rule {rule.name}, `key` {wanted}")
    key = rule.key_for(body.key) if body.key else ()
    return await collector.db.write(
        silence, body.receiver, rule.name, key, body.for_seconds, origin=origin
    )


@router.delete("/v1/silences/{silence_id}", status_code=204)
async def lift_silence(silence_id: str, collector: CollectorDep, origin: Origin, _: Admin) -> None:
    """End a silence early."""
    if not await collector.db.write(end_silence, silence_id, origin=origin):
        raise HTTPException(404, "no silence with that id is in force")
