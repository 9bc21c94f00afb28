"""A kill, as the collector pushes it and as `on_kill` receives it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from spendfuse.rules.matching import matches

RUN = "run"


@dataclass(frozen=True)
class Kill:
    id: str
    # The globs of each label, or of `run`. Empty when everything is stopped.
    match: dict[str, tuple[str, ...]] = field(hash=False)
    reason: str = ""
    expires_at: datetime | None = None

    def hits(self, labels: Mapping[str, str], run_id: str) -> bool:
        """Whether it stops such a call. Time plays no part: an expired kill is taken away."""
        return matches(self.match, {**labels, RUN: run_id} if RUN in self.match else labels)


def describe(match: Mapping[str, Sequence[str]]) -> str:
    pairs = (f"{label}={'|'.join(g or '(none)' for g in globs)}" for label, globs in match.items())
    return ", ".join(pairs) or "everything"
