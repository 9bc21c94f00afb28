"""Probes for whatever runs the collector."""

import asyncio

from fastapi import APIRouter, HTTPException

from spendfuse_collector.api.auth import CollectorDep
from spendfuse_collector.api.errors import RETRY_SOON
from spendfuse_collector.store.migrations import check_migrated

router = APIRouter(tags=["operations"])

_READY_SECONDS = 3


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """The process is alive. Says nothing about the database."""
    return {"status": "ok"}


@router.get("/readyz", responses={503: {"description": "Stopping, or without its database."}})
async def readyz(collector: CollectorDep) -> dict[str, str]:
    """The collector is not stopping, and can begin a write on its migrated database."""
    if collector.stopping.is_set():
        raise HTTPException(503, "the collector is stopping", RETRY_SOON)
    try:
        await asyncio.wait_for(collector.db.write(check_migrated), _READY_SECONDS)
    except TimeoutError:
        raise HTTPException(503, "the database does not answer", RETRY_SOON) from None
    return {"status": "ok"}
