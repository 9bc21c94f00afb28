"""Every route of the dashboard."""

from fastapi import APIRouter

from spendfuse_collector.web import (
    alerts,
    assets,
    budgets,
    findings,
    kills,
    login,
    one_run,
    overview,
    runs,
    selection,
)

router = APIRouter(include_in_schema=False)
for part in (assets, login, selection, overview, budgets, runs, one_run, findings, alerts, kills):
    router.include_router(part.router)
