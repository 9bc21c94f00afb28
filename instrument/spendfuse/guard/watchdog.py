"""The guard's one thread: it ends calls at their deadlines, even while they are stalled."""

from __future__ import annotations

import gc
import math
import queue
import threading
import time
from collections.abc import Callable

from spendfuse import faults

_collecting_thread: int | None = None


def _note_collection(phase: str, _info: object) -> None:
    global _collecting_thread
    _collecting_thread = threading.get_ident() if phase == "start" else None


class Watchdog:
    def __init__(self, expire: Callable[[], float]) -> None:
        """`expire` ends what is overdue, and returns the next deadline on the monotonic clock."""
        self._expire = expire
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._started = threading.Lock()
        self.next_look = math.inf  # written under the guard's lock

    def start(self) -> None:
        if self._started.acquire(blocking=False):
            if _note_collection not in gc.callbacks:
                gc.callbacks.append(_note_collection)
            threading.Thread(target=self._watch, name="spendfuse-watchdog", daemon=True).start()

    def look_at(self, deadline: float) -> None:
        if deadline < self.next_look:
            self.next_look = deadline
            self.start()
            self._jobs.put(None)

    def outside_collection(self, job: Callable[[], object]) -> None:
        """Run the job now, unless the garbage collector is calling: it may strike inside a lock."""
        if _collecting_thread == threading.get_ident():
            self._jobs.put(job)
        else:
            job()

    def _watch(self) -> None:
        while True:
            try:
                wait_seconds = min(max(self._expire() - time.monotonic(), 0), 3600)
                if job := self._jobs.get(timeout=wait_seconds):
                    job()
                    del job
            except queue.Empty:
                pass
            except Exception:
                faults.report("watching deadlines")
                time.sleep(1)
