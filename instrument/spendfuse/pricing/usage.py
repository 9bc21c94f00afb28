"""What a provider reports about one call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

CostSource = Literal["provider", "list", "estimated", "cache", "unpriced"]

# No call uses this many of anything: a report that says so is broken.
_SENSELESS_COUNT = 10**10


@dataclass(slots=True)
class Usage:
    input_tokens: int = 0  # cache reads and writes included
    output_tokens: int = 0  # reasoning included
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    # Whatever else can have a price of its own (audio, searches), by genai-prices' usage keys.
    details: Mapping[str, int] | None = None

    def makes_sense(self) -> bool:
        """Servers that don't count send zeros, or -1, and neither may pass for a free call."""
        counts = (
            self.input_tokens,
            self.output_tokens,
            self.cache_read_tokens,
            self.cache_write_tokens,
            self.reasoning_tokens,
            *(self.details.values() if self.details else ()),
        )
        return min(counts) >= 0 and 0 < max(counts) < _SENSELESS_COUNT


def add_up(usages: Iterable[Usage]) -> Usage:
    total = Usage()
    details: dict[str, int] = {}
    for usage in usages:
        total.input_tokens += usage.input_tokens
        total.output_tokens += usage.output_tokens
        total.cache_read_tokens += usage.cache_read_tokens
        total.cache_write_tokens += usage.cache_write_tokens
        total.reasoning_tokens += usage.reasoning_tokens
        for key, count in (usage.details or {}).items():
            details[key] = details.get(key, 0) + count
    total.details = details or None
    return total


@dataclass(slots=True)
class Reading:
    usage: Usage | None = None
    model: str | None = None
    response_id: str | None = None
    tier: str | None = None
    billed_nano_usd: int | None = None  # the provider's own bill
    complete: bool = False  # the final usage was seen
    hit_limit: bool = False  # the reply ended at the output limit
    # The parts of `usage`, where they are priced apart: each with its model, if it has its own.
    passes: Sequence[tuple[str | None, Usage]] = ()
