"""The guard's one thread: it ends calls at their deadlines, and streams that nobody reads."""

from __future__ import annotations

import functools
import gc
import math
import queue
import threading
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager

from spendfuse import faults
from spendfuse.guard import runaways
from spendfuse.guard.tickets import Ticket

# When one branch of a parallel stream fails, LangChain stops reading the others without closing
# them. They would bill, and hold money, until the garbage collector came by.
_ORPHAN_SECONDS = 0.25

_collecting_thread: int | None = None


def _note_collection(phase: str, _info: object) -> None:
    global _collecting_thread
    _collecting_thread = threading.get_ident() if phase == "start" else None


class Watchdog:
    def __init__(self, lock: AbstractContextManager[object], flights: Collection[Ticket]) -> None:
        self._lock = lock
        self._flights = flights
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._started = threading.Lock()
        self._next_look = math.inf

    def start(self) -> None:
        if self._started.acquire(blocking=False):
            # Anew: gevent may have patched threads since, and the old queue would block them all.
            self._jobs = queue.SimpleQueue()
            if _note_collection not in gc.callbacks:
                gc.callbacks.append(_note_collection)
            threading.Thread(target=self._run, name="spendfuse-watchdog", daemon=True).start()

    def watch(self, ticket: Ticket) -> None:
        """The ticket has been granted. Call it holding the guard's lock."""
        if ticket.interrupt is not None and ticket.deadline < self._next_look:
            self._look_at(ticket.deadline)
        if ticket.is_orphan():
            self.look_for_orphans()

    def look_for_orphans(self) -> None:
        if self._flights:
            with self._lock:
                self._look_at(time.monotonic() + _ORPHAN_SECONDS)

    def outside_collection(self, job: Callable[[], object]) -> None:
        """Run the job now, unless the garbage collector is calling: it may strike inside a lock."""
        if _collecting_thread == threading.get_ident() and self._started.locked():
            self._jobs.put(job)
        else:
            job()

    def _look_at(self, when: float) -> None:
        if when < self._next_look:
            self._next_look = when
            self.start()
            self._jobs.put(None)

    def _run(self) -> None:
        while True:
            try:
                wait_seconds = self._next_look - time.monotonic()
                if wait_seconds <= 0:
                    self._look()
                elif job := self._jobs.get(timeout=min(wait_seconds, 3600)):
                    job()
                    del job
            except queue.Empty:
                pass
            except Exception:
                faults.report("watching deadlines")

    def _look(self) -> None:
        endings: list[Callable[[], object]] = []
        with self._lock:
            now, self._next_look = time.monotonic(), math.inf
            for ticket in list(self._flights):
                if ticket.deadline > now:
                    self._next_look = min(self._next_look, ticket.deadline)
                elif interrupt := ticket.interrupt:
                    endings.append(functools.partial(interrupt, runaways.expire(ticket, now)))
                if (abandon := ticket.abandon) and ticket.is_orphan():
                    if ticket.paused_at and ticket.paused_at == ticket.last_seen_at:
                        endings.append(abandon)
                    ticket.last_seen_at = ticket.paused_at
                    self._next_look = min(self._next_look, now + _ORPHAN_SECONDS)
        for end in endings:
            end()
