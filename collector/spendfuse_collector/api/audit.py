"""Waste in the ledger, ranked by dollars."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from spendfuse.rules.measures import usd_text
from spendfuse_collector.api.auth import CollectorDep, Read
from spendfuse_collector.api.queries import SelectionDep, bad_request
from spendfuse_collector.reports.audit.audit import audit
from spendfuse_collector.reports.audit.findings import Finding, Kind
from spendfuse_collector.reports.times import iso_time

router = APIRouter(tags=["reports"])


class FindingRow(BaseModel):
    kind: Kind
    title: str
    service: str | None
    stage: str | None
    calls: int
    tokens: int
    usd: str = Field(description="Spent on what was found.")
    saving_usd: str = Field(description="The part of `usd` that the fix would have saved.")
    evidence: str
    fix: str
    rule: str | None = Field(description="YAML to add under `rules`.")
    code: str | None = Field(description="A line of Python.")
    run_ids: list[str] = Field(description="Up to three examples.")


class AuditReport(BaseModel):
    findings: list[FindingRow] = Field(description="Dearest first. They may overlap.")
    since: str
    until: str | None
    calls: int
    usd: str
    unshaped_calls: int = Field(description="Chat calls whose prompts could not be audited.")
    unpriced_calls: int = Field(description="Calls that are in no dollar figure.")


@router.get("/v1/audit")
async def get_audit(
    request: Request, collector: CollectorDep, _: Read, selection: SelectionDep
) -> AuditReport:
    """With no `since`, the 24 hours up to the newest call. Other parameters filter by label."""
    with bad_request():
        found = await audit(
            collector,
            selection.since,
            selection.until,
            where=selection.where,
            is_abandoned=request.is_disconnected,
        )
        timezone = collector.rules.timezone
        since = iso_time(max(found.since, 0), timezone)
        until = None if found.until is None else iso_time(max(found.until, 0), timezone)
    return AuditReport(
        findings=list(map(_row, found.findings)),
        since=since,
        until=until,
        calls=found.calls,
        usd=usd_text(found.nano_usd),
        unshaped_calls=found.unshaped_calls,
        unpriced_calls=found.unpriced_calls,
    )


def _row(finding: Finding) -> FindingRow:
    return FindingRow(
        kind=finding.kind,
        title=finding.title,
        service=finding.service,
        stage=finding.stage,
        calls=finding.calls,
        tokens=finding.tokens,
        usd=usd_text(finding.nano_usd),
        saving_usd=usd_text(finding.saving_nano_usd),
        evidence=finding.evidence,
        fix=finding.fix,
        rule=finding.rule,
        code=finding.code,
        run_ids=list(finding.run_ids),
    )
