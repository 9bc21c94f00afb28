"""Keeps a replica's rules and pushed state up with the database, and records who listens."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from sqlalchemy import Connection

from spendfuse.wire.kills import Kill
from spendfuse.wire.leases import Recalls
from spendfuse.wire.state import HOLD_SECONDS, State
from spendfuse_collector.budgets.recalls import current_recalls
from spendfuse_collector.control.feed import Feed
from spendfuse_collector.control.kills import lift_expired
from spendfuse_collector.control.live_rules import HEARTBEAT_SECONDS, LiveRules
from spendfuse_collector.service import Collector
from spendfuse_collector.store.database import Unavailable
from spendfuse_collector.store.fleet import STATE_TOPIC, record_processes, version_and_hash_key
from spendfuse_collector.store.kills import StoredKill, any_kill_expired, kills_in_force
from spendfuse_collector.store.rule_sets import Command, StoredRules, read_rule_sets

# How late a kill can be where no wake-up arrives: through PgBouncer, or from another process
# on SQLite.
REREAD_SECONDS = 0.25
CHECK_SECONDS = 0.5
REPORT_SECONDS = 0.2
OUTAGE_SECONDS = 1.0
LIVE_SECONDS = HOLD_SECONDS + 10


async def start(collector: Collector) -> None:
    """Settle the rules in force. Raises RulesError if the collector's file has mistakes."""
    await collector.part(LiveRules).start()
    await refresh(collector)


async def run(collector: Collector) -> None:
    rules = collector.part(LiveRules)
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(_follow_database(collector))
            group.create_task(_repeat(CHECK_SECONDS, rules.check_file))
            group.create_task(_repeat(CHECK_SECONDS, rules.recount))
            group.create_task(_repeat(HEARTBEAT_SECONDS, rules.heartbeat))
            group.create_task(_repeat(CHECK_SECONDS, lambda: _lift_expired(collector)))
            group.create_task(_repeat(CHECK_SECONDS, collector.part(_Follower).end_timed_kills))
            group.create_task(_repeat(REPORT_SECONDS, lambda: _record_reports(collector)))
    finally:
        if collector.stopping.is_set():
            with contextlib.suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(1):
                    await rules.stop()
                    if collector.part(Feed).reported.is_set():
                        await _record_reports(collector)


async def refresh(collector: Collector) -> None:
    """Read the state, and push it if it has changed."""
    await collector.part(_Follower).refresh()


class _Reading(NamedTuple):
    version: int
    hash_key: str
    recalls: Recalls
    changed: tuple[dict[Command, StoredRules], list[StoredKill]] | None


def _read(conn: Connection, known: State | None) -> _Reading:
    version, hash_key = version_and_hash_key(conn)
    same = known is not None and (known.version, known.hash_key) == (version, hash_key)
    changed = None if same else (read_rule_sets(conn), kills_in_force(conn))
    return _Reading(version, hash_key, current_recalls(conn), changed)


class _Follower:
    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._state: State | None = None
        # One at a time, so that an older reading is never pushed after a newer.
        self._turn = asyncio.Lock()
        self._read_at = time.monotonic()

    async def refresh(self) -> None:
        collector = self._collector
        async with self._turn:
            reading = await collector.db.read(_read, self._state)
            self._read_at = time.monotonic()
            if reading.changed:
                sets, kills = reading.changed
                collector.part(LiveRules).follow(sets)
                self._state = State(
                    version=reading.version,
                    rules=collector.rules.to_wire(),
                    kills=tuple(Kill(k.id, k.match, k.reason, k.expires_at) for k in kills),
                    recalls=reading.recalls,
                    hash_key=reading.hash_key,
                )
            elif self._state and self._state.recalls != reading.recalls:
                self._state = self._state.model_copy(update={"recalls": reading.recalls})
            else:
                return
            collector.part(Feed).publish(self._state)

    async def end_timed_kills(self) -> None:
        """By this replica's clock, while the database's can't be asked."""
        if self._state and time.monotonic() - self._read_at > OUTAGE_SECONDS:
            self._state = self._state.without_expired_kills()
            self._collector.part(Feed).publish(self._state)


async def _follow_database(collector: Collector) -> None:
    signals = collector.db.signals
    while True:
        seen = signals.count(STATE_TOPIC)
        # Programs go on with the last state that was read, and /readyz tells of the outage.
        with contextlib.suppress(Unavailable):
            await refresh(collector)
        await signals.wait(STATE_TOPIC, REREAD_SECONDS, seen)


async def _repeat(pause_seconds: float, step: Callable[[], Awaitable[None]]) -> None:
    while True:
        with contextlib.suppress(Unavailable):
            await step()
        await asyncio.sleep(pause_seconds)


async def _lift_expired(collector: Collector) -> None:
    if await collector.db.read(any_kill_expired):
        await collector.db.write(lift_expired, collector.rules)


async def _record_reports(collector: Collector) -> None:
    """Write all that came since the last time at once: after a kill, every process reports."""
    feed = collector.part(Feed)
    await feed.reported.wait()
    reports = feed.take_reports()
    live = {process: report for process, report in reports.items() if report}
    await collector.db.write(record_processes, live, reports.keys() - live, LIVE_SECONDS)
