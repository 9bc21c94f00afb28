"""What one running collector's routes and jobs share."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from spendfuse.rules.model import RuleSet
from spendfuse_collector.store.database import Database
from spendfuse_collector.store.entries import Entry
from spendfuse_collector.tokens import Tokens

T = TypeVar("T")


@dataclass(eq=False)
class Collector:
    db: Database
    tokens: Tokens
    rules_path: Path | None = None
    # The rules in force, with this replica's receivers. Replaced, never changed.
    rules: RuleSet = field(default_factory=RuleSet)
    # Keeps its own file's rules, whatever other collectors on the database have.
    own_rules: bool = False
    # Set as soon as shutdown begins: long polls answer, and /readyz fails.
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    # Called after each commit of ingest, with the entries newly counted and those taken back.
    observers: list[Callable[[Sequence[Entry], Sequence[Entry]], None]] = field(
        default_factory=list
    )
    _parts: dict[object, Any] = field(default_factory=dict, repr=False)

    def part(self, make: Callable[[Collector], T]) -> T:
        """This collector's one `make(collector)`: where a part keeps its state in memory."""
        if make not in self._parts:
            self._parts[make] = make(self)
        part: T = self._parts[make]
        return part

    def begin_stopping(self) -> None:
        self.stopping.set()
        self.db.signals.send_all()
