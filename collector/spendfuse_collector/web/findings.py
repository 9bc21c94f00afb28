"""What the audit finds. It reads every call, so it runs in the background and is kept a while."""

import asyncio
import time
from dataclasses import dataclass
from typing import Literal

from fastapi import Response

from spendfuse_collector.reports.audit.audit import Audit, audit
from spendfuse_collector.service import Collector
from spendfuse_collector.web.pages import ReadPage, page_router

router = page_router()

Range = Literal["24h", "7d"]
_DAYS: dict[Range, int] = {"24h": 1, "7d": 7}
_PATIENCE_SECONDS = 0.15
# An audit is kept this many times as long as it took: a small one is always fresh, and large
# ones take a small share of the collector's time.
_KEPT_FOR_COSTS = 30


@dataclass(frozen=True)
class _Kept:
    audit: Audit
    stale_at: float


class _Audits:
    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._kept: dict[Range, _Kept] = {}
        self._running: dict[Range, asyncio.Task[None]] = {}

    async def latest(self, range: Range) -> tuple[Audit | None, bool]:
        """The newest result, and whether a newer one is on its way."""
        self._forget_if_ended(range)
        kept = self._kept.get(range)
        if range not in self._running and (kept is None or kept.stale_at <= time.monotonic()):
            self._running[range] = asyncio.create_task(self._run(range))
        if task := self._running.get(range):
            await asyncio.wait([task], timeout=_PATIENCE_SECONDS)
            self._forget_if_ended(range)
        kept = self._kept.get(range)
        return kept.audit if kept else None, range in self._running

    def _forget_if_ended(self, range: Range) -> None:
        """Raises what the audit raised, so that a failure reaches the page."""
        if range in self._running and self._running[range].done():
            self._running.pop(range).result()

    async def _run(self, range: Range) -> None:
        began, now = time.monotonic(), time.time()
        found = await audit(self._collector, now - _DAYS[range] * 86_400, now)
        ended = time.monotonic()
        self._kept[range] = _Kept(found, ended + (ended - began) * _KEPT_FOR_COSTS)


@router.get("/findings")
async def findings(page: ReadPage, range: Range = "24h") -> Response:
    found, is_updating = await page.collector.part(_Audits).latest(range)
    return await page.show("findings.html", audit=found, is_updating=is_updating, range=range)
