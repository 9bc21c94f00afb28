"""Routes by which programs lease credit."""

from fastapi import APIRouter

from spendfuse.wire.leases import FAREWELL_PATH, LEASES_PATH, Farewell, Message, Reply
from spendfuse_collector.api.auth import App, CollectorDep
from spendfuse_collector.budgets.leasing import answer, take_leave
from spendfuse_collector.budgets.urgency import Urgency

router = APIRouter()


@router.post(LEASES_PATH)
async def lease(message: Message, collector: CollectorDep, _: App) -> Reply:
    """Open, top up, report and return a process's leases."""
    if message.asks:
        collector.part(Urgency).note_ask()
    return await collector.db.write(answer, collector.rules, message)


@router.post(FAREWELL_PATH, status_code=204)
async def farewell(farewell: Farewell, collector: CollectorDep, _: App) -> None:
    """Return the credit of a process that has ended."""
    await collector.db.write(take_leave, farewell)
