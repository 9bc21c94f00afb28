"""One replica's long polls: the state that they wait for, and what their processes report."""

import asyncio
import hashlib
from typing import NamedTuple

from spendfuse.wire.state import State
from spendfuse_collector.service import Collector


class Snapshot(NamedTuple):
    """A state, encoded once for all who listen."""

    version: int
    tag: str
    body: bytes


class Report(NamedTuple):
    service: str
    applied_version: int


class Feed:
    """Used on the event loop alone."""

    def __init__(self, collector: Collector) -> None:
        self.snapshot: Snapshot | None = None
        self.listeners: set[asyncio.Future[None]] = set()
        self._reports: dict[str, Report | None] = {}
        self.reported = asyncio.Event()
        # Long polls would hold up a shutdown.
        self._stopping = asyncio.create_task(collector.stopping.wait())
        self._stopping.add_done_callback(lambda _: self._wake())

    def publish(self, state: State) -> None:
        body = state.model_dump_json().encode()
        if self.snapshot is None or body != self.snapshot.body:
            self.snapshot = Snapshot(state.version, hashlib.sha256(body).hexdigest()[:16], body)
            self._wake()

    def next_change(self) -> asyncio.Future[None]:
        """A future that is done at the next change or at shutdown. Cancel it when not wanted."""
        listener = asyncio.get_running_loop().create_future()
        self.listeners.add(listener)
        listener.add_done_callback(self.listeners.discard)
        return listener

    def report(self, process_id: str, report: Report | None) -> None:
        """Note what a process has applied, or with None that it has gone."""
        self._reports[process_id] = report
        self.reported.set()

    def take_reports(self) -> dict[str, Report | None]:
        reports, self._reports = self._reports, {}
        self.reported.clear()
        return reports

    def _wake(self) -> None:
        for listener in self.listeners:
            if not listener.done():
                listener.set_result(None)
