"""Walks the ledger call by call, without holding up the collector's other work."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from spendfuse_collector.service import Collector
from spendfuse_collector.store.database import Unavailable
from spendfuse_collector.store.entries import Entry, read_entries

_PAGE_ENTRIES = 1000
_MOST_SCANS = 4  # each holds its totals in memory


class _Turns:
    """Scans take turns page by page: together they keep at most one core from ingest, and a
    short one doesn't wait for the end of a long one."""

    def __init__(self, _: Collector) -> None:
        self.scan = asyncio.Semaphore(_MOST_SCANS)
        self.page = asyncio.Lock()


async def scan(
    collector: Collector,
    since: float | None,
    until: float | None,
    take: Callable[[Sequence[Entry]], None],
    is_abandoned: Callable[[], Awaitable[bool]] | None = None,
) -> None:
    """Each page is a transaction of its own, and is worked on away from the event loop."""
    after, turns = None, collector.part(_Turns)
    async with turns.scan:
        while True:
            if collector.stopping.is_set() or (is_abandoned and await is_abandoned()):
                raise Unavailable("a scan of the ledger was given up before its end")
            async with turns.page:
                page = await collector.db.read(
                    read_entries, since, until, after=after, limit=_PAGE_ENTRIES
                )
                await asyncio.to_thread(take, page)
            if len(page) < _PAGE_ENTRIES:
                return
            after = page[-1].key
