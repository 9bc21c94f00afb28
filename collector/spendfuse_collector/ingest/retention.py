"""The job that removes calls once they are older than the rules' `retention`."""

import asyncio
import logging
import time

from spendfuse_collector.service import Collector
from spendfuse_collector.store.pruning import prune_step

logger = logging.getLogger(__name__)

_STEP_ROWS = 500
_FIRST_SECONDS = 10
_EVERY_SECONDS = 3600
# A pruned day takes no more spans, so history that is being loaded gets time to arrive.
_OPEN_SECONDS = 86_400


async def run(collector: Collector) -> None:
    # The collector of one `spendfuse run` doesn't decide what a shared database keeps.
    if collector.own_rules:
        return
    await asyncio.sleep(_FIRST_SECONDS)
    while True:
        if removed := await prune(collector, time.time()):
            logger.info("retention removed %d calls and runs", removed, extra={"rows": removed})
        await asyncio.sleep(_EVERY_SECONDS)


async def prune(collector: Collector, now: float) -> int:
    """Remove all that is due, leaving the database to others for half the time."""
    total = 0
    while True:
        began = time.monotonic()
        ended_before = int(now - collector.rules.retention_seconds)
        opened_before = int(now - _OPEN_SECONDS)
        removed = await collector.db.write(prune_step, ended_before, opened_before, _STEP_ROWS)
        if not removed:
            return total
        total += removed
        await asyncio.sleep(time.monotonic() - began)
