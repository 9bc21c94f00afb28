"""Whether calls are waiting for credit, so that long transactions had better be short ones."""

import math
import time

from spendfuse_collector.service import Collector

_LATELY_SECONDS = 2.0


class Urgency:
    def __init__(self, collector: Collector) -> None:
        self._asked_at = -math.inf

    def note_ask(self) -> None:
        self._asked_at = time.monotonic()

    @property
    def calls_are_waiting(self) -> bool:
        return time.monotonic() - self._asked_at < _LATELY_SECONDS
