"""Sends the spool to the collector, and the spools of dead processes too."""

from __future__ import annotations

import contextlib
import math
import os
import random
import threading
import time
from collections.abc import Iterator

from spendfuse import faults
from spendfuse.link.delivery import Courier, UndeliveredError
from spendfuse.link.replay import replay_all, spool_folders
from spendfuse.link.spool import Spool
from spendfuse.settings import Settings
from spendfuse.wire.leases import Farewell

EXPORT_SECONDS = 0.5
RETRY_SECONDS = 1.0
REPLAY_SECONDS = 1.0  # between looks for dead siblings; longer where there are many
REPLAY_TURN_SECONDS = 5.0  # after which this process's own calls go first again


class Exporter:
    def __init__(self, settings: Settings, spool: Spool) -> None:
        self._root = settings.spool
        self._spool = spool
        self._courier = Courier(settings)
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def run(self) -> None:
        jitter, replay_at, pause_seconds = random.Random(), 0.0, EXPORT_SECONDS
        pid = os.getpid()  # gevent's threads outlive a fork
        while not self._stopped.wait(pause_seconds) and pid == os.getpid():
            try:
                with self._lock:
                    self._send_own(math.inf)
                    if (now := time.monotonic()) >= replay_at:
                        replay_at = now + max(REPLAY_SECONDS, len(spool_folders(self._root)) / 20)
                        replay_all(self._root, self._courier, now + REPLAY_TURN_SECONDS)
                pause_seconds = EXPORT_SECONDS
                continue
            except UndeliveredError:
                pass
            except Exception:
                faults.report("sending spans")
            pause_seconds = RETRY_SECONDS * jitter.uniform(0.5, 1)

    def flush(self, deadline: float) -> None:
        """Send all that is spooled here. Raises UndeliveredError."""
        with self._turn(deadline):
            self._send_own(deadline)
            replay_all(self._root, self._courier, deadline)

    def leave(self, farewell: Farewell | None, deadline: float) -> None:
        """Send what is left and then the farewell, and stop. Raises UndeliveredError."""
        self._stopped.set()
        with self._turn(deadline), contextlib.closing(self._courier):
            self._send_own(deadline)
            dropped_calls = self._spool.dropped_calls
            if farewell is not None:
                farewell.dropped_calls, farewell.complete = dropped_calls, not dropped_calls
                self._courier.send_farewell(farewell, deadline)
            self._spool.remove_if_empty()
            replay_all(self._root, self._courier, deadline)

    def _send_own(self, deadline: float) -> None:
        # Only what is there now: sending each call as it ends would cost a request a call.
        spool, added_calls = self._spool, self._spool.added_calls
        while spool.done_calls < added_calls and (batch := spool.next_batch()):
            spool.acknowledge(batch, self._courier.send_spans(batch.spans, deadline))

    @contextlib.contextmanager
    def _turn(self, deadline: float) -> Iterator[None]:
        if not self._lock.acquire(timeout=max(0, deadline - time.monotonic())):
            raise UndeliveredError
        try:
            yield
        finally:
            self._lock.release()
