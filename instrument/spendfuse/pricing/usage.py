"""What a provider reports about one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

CostSource = Literal["provider", "list", "estimated", "cache", "unpriced"]


@dataclass(slots=True)
class Usage:
    input_tokens: int = 0  # cache reads and writes included
    output_tokens: int = 0  # reasoning included
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    # Whatever else can have a price of its own (audio, searches), by genai-prices' usage keys.
    details: Mapping[str, float] | None = None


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
