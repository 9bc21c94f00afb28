"""The background work of alerts: a courier for each receiver, and the timed chores."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

from spendfuse_collector.alerts import delivery, digests, early_warnings, posting
from spendfuse_collector.alerts.recording import SIGNAL, route_unrouted
from spendfuse_collector.alerts.tallies import summarise_due
from spendfuse_collector.service import Collector
from spendfuse_collector.store import alerts as store
from spendfuse_collector.store.database import Unavailable

logger = logging.getLogger(__name__)

# How late an alert can be where no wake-up arrives: through PgBouncer, or from another process.
_REREAD_SECONDS = 0.5
# A collector that gains receivers doesn't flood them with the past.
_ADOPT_SECONDS = 600
_WARNING_SECONDS = 3
_FAULT_PAUSE_SECONDS = 5


async def run(collector: Collector) -> None:
    async with asyncio.TaskGroup() as group:
        group.create_task(_every(30, partial(_summarise, collector)))
        group.create_task(_every(30, partial(_make_digests, collector)))
        group.create_task(_every(_WARNING_SECONDS, partial(_warn_early, collector)))
        group.create_task(_every(600, partial(_tidy, collector)))
        couriers: dict[str, asyncio.Task[None]] = {}
        while True:
            seen = collector.db.signals.count(SIGNAL)
            for receiver in collector.rules.receivers:
                if receiver not in couriers or couriers[receiver].done():
                    couriers[receiver] = group.create_task(_courier(collector, receiver))
            await _contained(partial(_adopt_unrouted, collector))
            await collector.db.signals.wait(SIGNAL, _REREAD_SECONDS, seen)


async def flush(collector: Collector, timeout_seconds: float = 5) -> None:
    """Deliver what is pending, for a collector that is about to stop. The rest stays queued."""
    rules = collector.rules
    deadline = time.monotonic() + timeout_seconds

    async def empty(receiver: str) -> None:
        async with posting.Sender() as sender:
            while True:
                wait = await delivery.deliver_next(
                    collector.db, sender, rules, receiver, hurry=True
                )
                if wait is None or time.monotonic() + wait > deadline:
                    return
                await asyncio.sleep(wait)

    with contextlib.suppress(TimeoutError, Unavailable):
        async with asyncio.timeout(timeout_seconds):
            await _warn_early(collector)
            await _adopt_unrouted(collector)
            await asyncio.gather(*map(empty, rules.receivers))


async def _courier(collector: Collector, receiver: str) -> None:
    """Each receiver has its own, so that one that hangs delays no other."""
    signals = collector.db.signals

    async def take_turn() -> None:
        seen = signals.count(SIGNAL)
        wait = await delivery.deliver_next(collector.db, sender, collector.rules, receiver)
        if wait is None:
            await signals.wait(SIGNAL, _REREAD_SECONDS, seen)
        else:
            # A storm or an outage is not woken for: it would be at each batch of spans.
            await asyncio.sleep(min(wait, _REREAD_SECONDS))

    async with posting.Sender() as sender:
        while receiver in collector.rules.receivers:
            await _contained(take_turn)


async def _every(seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        started = time.monotonic()
        await _contained(chore)
        # However many accounts there are, a chore takes only a small share of the collector.
        await asyncio.sleep(max(seconds, min(10 * (time.monotonic() - started), 60)))


async def _contained(step: Callable[[], Awaitable[None]]) -> None:
    """A fault in one chore must not stop the alerts of the others."""
    try:
        await step()
    except Unavailable:
        await asyncio.sleep(_REREAD_SECONDS)
    except Exception:
        logger.exception("a step of alerting failed, and will be tried again")
        await asyncio.sleep(_FAULT_PAUSE_SECONDS)


async def _adopt_unrouted(collector: Collector) -> None:
    since = time.time() - _ADOPT_SECONDS
    if not collector.rules.receivers:
        return
    if await collector.db.read(store.has_unrouted, since):
        await collector.db.write(route_unrouted, collector.rules, since)


async def _summarise(collector: Collector) -> None:
    await collector.db.write(summarise_due, collector.rules)


async def _make_digests(collector: Collector) -> None:
    rules = collector.rules
    if due := await collector.db.read(digests.due_digests, rules):
        await collector.db.write(digests.record_digests, rules, due)


async def _warn_early(collector: Collector) -> None:
    rules, db = collector.rules, collector.db
    if any(map(early_warnings.is_watched, rules.rules)):
        accounts = await db.write(early_warnings.take_accounts)
        if findings := await db.read(early_warnings.judge, rules, accounts):
            await db.write(early_warnings.warn, rules, findings)


async def _tidy(collector: Collector) -> None:
    for receiver, alerts in Counter(await collector.db.write(delivery.abandon_old)).items():
        logger.error("gave up on %d alert(s) for receiver %s after a day", alerts, receiver)
    for prune_step in (store.prune_step, early_warnings.prune_step):
        while await collector.db.write(prune_step):
            await asyncio.sleep(0.1)
