"""One set of rates as whole numbers, so that pricing a call is a few multiplications.

It follows genai-prices' own calculation: a count is charged at the most specific rate that covers
it (cached audio, then cached or audio, then input), and a long prompt moves every count to the
dearer band.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING

from spendfuse.pricing.catalog import price_list
from spendfuse.pricing.usage import Usage

if TYPE_CHECKING:
    from genai_prices.types import TieredPrices
    from genai_prices.units import UnitDef

# Some rates are fractions of a nano-dollar a token, so sums are kept in 10^-18 dollars.
ATTO_PER_NANO = 10**9
_ATTO_PER_USD = 10**18


@dataclass(frozen=True, slots=True)
class Rates:
    """The dearest that a request can be charged, in nano-dollars."""

    input_nano: float  # a token
    output_nano: float  # a token
    request_nano: int
    tool_call_nano: int  # one call of a tool that the provider runs


class Tariff:
    def __init__(self, prices: Mapping[str, Decimal | TieredPrices], *, exact: bool) -> None:
        """`prices` is by genai-prices' price keys; with none, the model is free."""
        self.exact = exact or not prices  # False: the rates of another tier stand in
        by_price_key = {unit.price_key: unit for unit in price_list()._registry.units.values()}
        self._units = sorted(
            (by_price_key[key] for key in prices if key in by_price_key),
            key=lambda unit: -len(unit.dimensions),
        )
        self._keys = frozenset(unit.usage_key for unit in self._units)
        self._band_starts = sorted(
            {
                tier.start
                for price in prices.values()
                if not isinstance(price, Decimal)
                for tier in price.tiers
            }
        )
        self._plain_terms: dict[int, tuple[int, int, int]] = {}
        self._bands = [
            [
                (unit.usage_key, _atto(prices[unit.price_key], unit, tokens), self._parts(unit))
                for unit in self._units
            ]
            for tokens in (0, *(start + 1 for start in self._band_starts))
        ]

    def _parts(self, whole: UnitDef) -> tuple[str, ...]:
        return tuple(
            unit.usage_key
            for unit in self._units
            if unit is not whole and whole.dimensions.items() <= unit.dimensions.items()
        )

    def charge(self, usage: Usage) -> tuple[int, bool]:
        """The cost in atto-dollars, and whether it is exact."""
        band = bisect_left(self._band_starts, usage.input_tokens)
        if (
            usage.details
            or usage.cache_read_tokens
            or usage.cache_write_tokens
            or usage.reasoning_tokens
        ):
            return self._charge_parts(usage, band)
        # With no parts, the cost within a band is linear, and its three terms are worked out once.
        terms = self._plain_terms.get(band)
        if terms is None:
            whole = self._charge_parts(Usage(0, 0), band)[0]
            terms = self._plain_terms[band] = (
                whole,
                self._charge_parts(Usage(1, 0), band)[0] - whole,
                self._charge_parts(Usage(0, 1), band)[0] - whole,
            )
        return terms[0] + terms[1] * usage.input_tokens + terms[2] * usage.output_tokens, self.exact

    def _charge_parts(self, usage: Usage, band: int) -> tuple[int, bool]:
        counts = {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cache_read_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
            "output_reasoning_tokens": usage.reasoning_tokens,
            "requests": 1,
        }
        exact = (
            self.exact and usage.cache_read_tokens + usage.cache_write_tokens <= usage.input_tokens
        )
        if usage.details:
            counts.update(usage.details)
            # Tokens with no rate of their own are in a total; a fee with none is left out.
            for key in usage.details:
                if key not in self._keys and not key.endswith("_tokens"):
                    exact = False
        total = 0
        for key, rate, parts in self._bands[band]:
            rest = whole = counts.get(key, 0)
            for part in parts:
                rest -= counts[part]
            if rest < 0:
                # The parts exceed their whole, so perhaps it leaves them out: the dearer reading.
                rest, exact = whole, False
            counts[key] = rest
            total += rest * rate
        return total, exact

    def band(self, input_tokens: int) -> int:
        """The smallest prompt that has the same rates as one of `input_tokens`."""
        band = bisect_left(self._band_starts, input_tokens)
        return self._band_starts[band - 1] + 1 if band else 0

    def dearest(
        self, input_tokens: int, cache_writes: bool, media: bool
    ) -> tuple[float, float, int, int]:
        """The figures of `Rates`, for a prompt of at most `input_tokens`."""
        band = bisect_left(self._band_starts, input_tokens)
        most: dict[str, int] = {}
        for rates in self._bands[: band + 1]:
            for unit, (key, rate, _) in zip(self._units, rates, strict=True):
                kind = unit.dimensions["family"]
                if kind == "tokens":
                    kind = unit.dimensions["direction"]
                is_media = unit.dimensions.get("modality", "text") != "text"
                if kind == "input" and (
                    (is_media and not media) or ("write" in key and not cache_writes)
                ):
                    continue
                most[kind] = max(rate, most.get(kind, 0))
        return (
            most.get("input", 0) / ATTO_PER_NANO,
            most.get("output", 0) / ATTO_PER_NANO,
            -(-most.get("requests", 0) // ATTO_PER_NANO),
            -(-most.get("tool_calls", 0) // ATTO_PER_NANO),
        )


def _atto(price: Decimal | TieredPrices, unit: UnitDef, input_tokens: int) -> int:
    """The price of one of `unit`, for a prompt of that size."""
    if not isinstance(price, Decimal):
        reached = [tier.price for tier in price.tiers if input_tokens > tier.start]
        price = reached[-1] if reached else price.base
    # Whole numbers, since the program may have lowered the precision of decimal arithmetic.
    numerator, denominator = price.as_integer_ratio()
    return numerator * _ATTO_PER_USD // (denominator * unit.per)
