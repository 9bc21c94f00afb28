"""Takes export requests in: bounded in memory, and polite to the event loop and the database."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass, field

from spendfuse_collector.budgets.urgency import Urgency
from spendfuse_collector.ingest import otlp_json, otlp_protobuf
from spendfuse_collector.ingest.otlp import JSON, TooLarge, gunzip
from spendfuse_collector.ingest.reader import SpanReader
from spendfuse_collector.ingest.recording import Recorded, record
from spendfuse_collector.service import Collector
from spendfuse_collector.store.database import Unavailable
from spendfuse_collector.store.entries import Entry

TRANSACTION_ENTRIES = 512
_URGENT_ENTRIES = 96  # dearer for each span, but a lease may have to wait out a transaction
_WAITING_BYTES = 24 * 1024 * 1024
_REQUEST_BYTES = 32 * 1024  # what a request is reckoned to take beside its body
_SMALL_BYTES = 16 * 1024
_THREAD_BYTES = 512 * 1024
_UPLOAD_SECONDS = 60
_TURN_SECONDS = 5
_SPANS_BETWEEN_YIELDS = 32
_TOO_OLD = "retention has already pruned the day on which it ended"


class Overloaded(Exception):
    """The sender should try again shortly."""


@dataclass
class Tally:
    """Spans by what became of them, since the collector started."""

    counted: int = 0
    repeated: int = 0
    ignored: int = 0
    rejected: int = 0
    overloads: int = 0


@dataclass
class _Write:
    entries: list[Entry]
    done: asyncio.Future[Recorded] = field(default_factory=asyncio.Future)


class Intake:
    def __init__(self, collector: Collector) -> None:
        self.tally = Tally()
        self._collector = collector
        self._reader: SpanReader | None = None
        self._waiting_bytes = 0
        # One large request is read while another is written.
        self._turns = asyncio.Semaphore(2)
        self._writes: deque[_Write] = deque()
        self._writer: asyncio.Task[None] | None = None

    async def take(self, chunks: AsyncIterable[bytes], kind: str, gzipped: bool) -> Counter[str]:
        """Commit the request's model calls, and return why any spans were rejected."""
        async with self._received(chunks) as body:
            if gzipped and len(body) <= _SMALL_BYTES:
                with contextlib.suppress(TooLarge):
                    body, gzipped = gunzip(body, _SMALL_BYTES), False
            if not gzipped and len(body) <= _SMALL_BYTES:
                return await self._record(body, kind)
            async with self._turn():
                if gzipped:
                    body = await asyncio.to_thread(gunzip, body)
                return await self._record(body, kind)

    @contextlib.asynccontextmanager
    async def _received(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        parts: list[bytes] = []
        size = _REQUEST_BYTES
        self._waiting_bytes += size
        try:
            try:
                async with asyncio.timeout(_UPLOAD_SECONDS):
                    async for chunk in chunks:
                        if self._waiting_bytes + len(chunk) > _WAITING_BYTES:
                            raise self._overloaded()
                        size += len(chunk)
                        self._waiting_bytes += len(chunk)
                        parts.append(chunk)
            except TimeoutError:
                raise Overloaded("the body did not arrive in time") from None
            body = b"".join(parts)
            parts.clear()
            yield body
        finally:
            self._waiting_bytes -= size

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_TURN_SECONDS):
                await self._turns.acquire()
        except TimeoutError:
            raise self._overloaded() from None
        try:
            yield
        finally:
            self._turns.release()

    def _overloaded(self) -> Overloaded:
        self.tally.overloads += 1
        return Overloaded("the collector is busy; try again")

    async def _record(self, body: bytes, kind: str) -> Counter[str]:
        encoding = otlp_json if kind == JSON else otlp_protobuf
        if len(body) < _THREAD_BYTES:
            batches = encoding.read_batches(body)
        else:
            batches = await asyncio.to_thread(encoding.read_batches, body)
        if self._reader is None or self._reader.rules is not self._collector.rules:
            self._reader = SpanReader(self._collector.rules)
        rejected: Counter[str] = Counter()
        entries: list[Entry] = []
        seen = calls = too_old = 0
        most = self._transaction_entries()
        for seen, entry in enumerate(
            self._reader.read_all(batches, encoding.read_span, rejected), 1
        ):
            if entry:
                calls += 1
                entries.append(entry)
            if len(entries) >= most:
                too_old += await self._write(entries)
                entries, most = [], self._transaction_entries()
            elif seen % _SPANS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
        if entries:
            too_old += await self._write(entries)
        self.tally.ignored += seen - calls - rejected.total()
        self.tally.rejected += rejected.total() + too_old
        return rejected + Counter({_TOO_OLD: too_old})

    def _transaction_entries(self) -> int:
        is_urgent = self._collector.part(Urgency).calls_are_waiting
        return _URGENT_ENTRIES if is_urgent else TRANSACTION_ENTRIES

    async def _write(self, entries: list[Entry]) -> int:
        """Wait for the commit, and return how many of the entries were too old."""
        write = _Write(entries)
        self._writes.append(write)
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_all())
        too_old = (await asyncio.shield(write.done)).too_old
        return sum(entry.key in too_old for entry in entries) if too_old else 0

    async def _write_all(self) -> None:
        """One transaction at a time, so leases find a connection. Small requests share one."""
        while self._writes:
            group = [self._writes.popleft()]
            room = self._transaction_entries() - len(group[0].entries)
            while self._writes and len(self._writes[0].entries) <= room:
                group.append(self._writes.popleft())
                room -= len(group[-1].entries)
            await self._settle(group)

    async def _settle(self, group: list[_Write]) -> None:
        outcome: Recorded | Exception
        try:
            outcome = await self._commit([entry for write in group for entry in write.entries])
        except Exception as error:
            outcome = error
        for write in group:
            if not isinstance(outcome, Exception):
                write.done.set_result(outcome)
            elif len(group) == 1 or isinstance(outcome, Unavailable):
                write.done.set_exception(outcome)
            else:
                # Whatever one request did, it must not fail those that shared its transaction.
                await self._settle([write])

    async def _commit(self, entries: list[Entry]) -> Recorded:
        collector = self._collector
        recorded = await collector.db.write(record, collector.rules, entries)
        self.tally.counted += len(recorded.new)
        self.tally.repeated += len(entries) - len(recorded.new) - len(recorded.too_old)
        for observer in collector.observers:
            observer(recorded.new, recorded.taken_back)
        return recorded
