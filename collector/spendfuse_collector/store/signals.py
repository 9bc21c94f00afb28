"""Wakes tasks when a topic may have changed. Only a hint: the database is the truth."""

import asyncio
import contextlib
from collections import Counter, defaultdict


class Signals:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._events: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    def count(self, topic: str) -> int:
        """Take this before reading and give it to `wait`, so that no signal falls between."""
        return self._counts[topic]

    async def wait(self, topic: str, timeout_seconds: float, seen: int | None = None) -> bool:
        """Wait for the topic's next signal, or one since `seen`. False at the time-out."""
        if seen is not None and seen != self._counts[topic]:
            return True
        event = self._events[topic]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await event.wait()
        return event.is_set()

    def send(self, topic: str) -> None:
        """Signal this replica alone. Call it on the event loop."""
        self._counts[topic] += 1
        if event := self._events.pop(topic, None):
            event.set()

    def send_all(self) -> None:
        for topic in list(self._events):
            self.send(topic)
