"""One replica's long polls: the state that they wait for, and what their processes report."""

import asyncio
import hashlib
import itertools
from collections.abc import Container
from operator import itemgetter
from typing import NamedTuple

from spendfuse.wire.state import State
from spendfuse_collector.service import Collector


class Snapshot(NamedTuple):
    """A state, encoded once for all who listen."""

    version: int
    tag: str
    body: bytes

    @classmethod
    def of(cls, state: State) -> "Snapshot":
        body = state.model_dump_json().encode()
        return cls(state.version, hashlib.sha256(body).hexdigest()[:16], body)


class Report(NamedTuple):
    service: str
    applied_version: int


class Feed:
    """Used on the event loop alone."""

    def __init__(self, collector: Collector) -> None:
        self.snapshot: Snapshot | None = None
        self.listeners: dict[asyncio.Future[None], str] = {}  # each with its process
        self._recalled: dict[str, State] = {}  # for the processes that have recalls
        self._reports: dict[str, Report | None] = {}
        self.reported = asyncio.Event()
        # Long polls would hold up a shutdown.
        self._stopping = asyncio.create_task(collector.stopping.wait())
        self._stopping.add_done_callback(lambda _: self._wake())

    def publish(self, state: State) -> None:
        """A recall wakes its own process alone: near a cap there are many of them a second."""
        snapshot = Snapshot.of(state.model_copy(update={"recalls": ()}))
        before, self._recalled = (
            self._recalled,
            {
                process: state.model_copy(update={"recalls": tuple(recalls)})
                for process, recalls in itertools.groupby(state.recalls, itemgetter(0))
            },
        )
        if snapshot != self.snapshot:
            self.snapshot = snapshot
            self._wake()
        elif news := {p for p, told in self._recalled.items() if told != before.get(p)}:
            self._wake(news)

    def snapshot_for(self, process_id: str) -> Snapshot:
        assert self.snapshot is not None
        state = self._recalled.get(process_id)
        return self.snapshot if state is None else Snapshot.of(state)

    def next_change(self, process_id: str) -> asyncio.Future[None]:
        """A future that is done at the next change or at shutdown. Cancel it when not wanted."""
        listener = asyncio.get_running_loop().create_future()
        self.listeners[listener] = process_id
        listener.add_done_callback(self.listeners.pop)
        return listener

    def report(self, process_id: str, report: Report | None) -> None:
        """Note what a process has applied, or with None that it has gone."""
        self._reports[process_id] = report
        self.reported.set()

    def take_reports(self) -> dict[str, Report | None]:
        reports, self._reports = self._reports, {}
        self.reported.clear()
        return reports

    def _wake(self, only: Container[str] | None = None) -> None:
        for listener, process_id in self.listeners.items():
            if not listener.done() and (only is None or process_id in only):
                listener.set_result(None)
