"""A ledger entry as the audit sees it: its place, its shape, and what its parts cost."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from spendfuse.pricing.book import PriceBook
from spendfuse.pricing.usage import Reading, Usage
from spendfuse.rules.model import RuleSet
from spendfuse.wire.shape import Shape, unpack
from spendfuse_collector.store.entries import Entry

# Stages named after an id would otherwise make a finding, and use memory, for every call.
_MAX_PLACES = 1_000
_PROBE_TOKENS = 1_000


class Place(NamedTuple):
    service: str | None
    stage: str | None


class TokenRates(NamedTuple):
    """Nano-dollars a token. Only their ratios are used: amounts come from the ledger."""

    input: float
    output: float
    cache_read: float
    cache_write: float


# For a model that has a cost in the ledger but no price here. It has no known cache discount.
_USUAL_RATES = TokenRates(1, 4, 1, 1)


class Call:
    __slots__ = ("_size", "entry", "place", "rates", "scale", "shape")

    def __init__(self, entry: Entry, place: Place, rates: TokenRates) -> None:
        self.entry = entry
        self.place = place
        self.shape: Shape | None = unpack(entry.shape) if entry.shape else None
        self._size = self.shape.fixed_size + self.shape.conversation_size if self.shape else 0
        self.rates = rates
        listed = (
            entry.input_tokens * rates.input
            + entry.output_tokens * rates.output
            + entry.cache_read_tokens * (rates.cache_read - rates.input)
            + entry.cache_write_tokens * (rates.cache_write - rates.input)
        )
        # Turns `rates` into what this call really paid, on whatever tier.
        self.scale = entry.cost_nano_usd / listed if listed > 0 else 0.0

    def tokens(self, size: int) -> float:
        """The share of the billed input that this many bytes of the prompt make."""
        if size >= self._size:
            return self.entry.input_tokens if size else 0
        return self.entry.input_tokens * size / self._size

    def input_nano_usd(self, start_size: int, size: int) -> float:
        """What a stretch of the prompt cost. A cache covers the prompt from its start."""
        tokens = self.tokens(size)
        cached: float = self.entry.cache_read_tokens
        if cached:
            cached = min(tokens, max(cached - self.tokens(start_size), 0))
        return self.scale * ((tokens - cached) * self.rates.input + cached * self.rates.cache_read)


class CallReader:
    def __init__(self, rules: RuleSet) -> None:
        self._book = PriceBook(rules)
        self._places: dict[tuple[str | None, str | None], Place] = {}
        self._rates = lru_cache(1024)(self._find_rates)

    def read(self, entry: Entry) -> Call:
        labels = entry.labels
        key = labels.get("service"), labels.get("stage")
        place = self._places.get(key)
        if place is None:
            crowded = len(self._places) >= _MAX_PLACES
            place = Place(None, None) if crowded else self._places.setdefault(key, Place(*key))
        day = entry.ended_epoch_seconds // 86_400
        provider, model = labels.get("provider", ""), labels.get("model", "")
        return Call(entry, place, self._rates(provider, model, entry.response_model, day))

    def _find_rates(self, provider: str, model: str, answered: str | None, day: int) -> TokenRates:
        def rate(usage: Usage) -> float:
            reading = Reading(usage, model=answered, complete=True)
            nano_usd, _ = self._book.cost(provider, model, reading, day * 86_400)
            return (nano_usd or 0) / _PROBE_TOKENS

        # A fee for each request is in every probe, and is no part of a token's rate.
        fee = rate(Usage())
        input_rate = rate(Usage(_PROBE_TOKENS)) - fee
        if input_rate <= 0:
            return _USUAL_RATES
        others = (
            rate(Usage(output_tokens=_PROBE_TOKENS)),
            rate(Usage(_PROBE_TOKENS, cache_read_tokens=_PROBE_TOKENS)),
            rate(Usage(_PROBE_TOKENS, cache_write_tokens=_PROBE_TOKENS)),
        )
        return TokenRates(input_rate, *(other - fee if other else input_rate for other in others))
