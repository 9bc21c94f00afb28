"""One model's prices, by tier and by time: the list's, with the user's own on top."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING

from spendfuse.pricing.tariff import Tariff

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

_STANDARD_TIERS = frozenset({None, "default", "standard", "auto", "on_demand", "standard_only"})
# The list files a tier under the name of the request field that selects it.
_TIER_FIELDS = ("service_tier", "speed", "processing")
# Prices change at midnight UTC, or for off-peak hours on the hour or half hour.
PERIOD_SECONDS = 1800
_MOST_TARIFFS = 64


class Listing:
    def __init__(
        self,
        listed: tuple[Provider, ModelInfo] | None,
        own_prices: Mapping[str, Decimal],
    ) -> None:
        self._own_prices = own_prices
        # `input` alone prices an embedding model, but must not make a chat model's replies free.
        self.prices_output = listed is not None or not own_prices or "output_mtok" in own_prices
        self._model = listed[1] if listed else None
        # A provider that resells a model has its standard prices, but not its maker's tiers.
        sells_tiers = listed is not None and any(m is listed[1] for m in listed[0].models)
        self._variants = (self._model and sells_tiers and self._model.price_variants) or []
        self._timed = self._model is not None and (
            isinstance(self._model.prices, list) or any(v.constraint for v in self._variants)
        )
        # Claude writes to its cache only when asked; others do as they see fit.
        self.writes_cache_unasked = self._model is None or "claude" not in self._model.id
        self._tariffs: dict[tuple[str | None, float], Tariff] = {}

    def tariff(self, tier: str | None, at_epoch_seconds: float) -> Tariff:
        key = (tier, at_epoch_seconds // PERIOD_SECONDS if self._timed else 0)
        tariff = self._tariffs.get(key)
        if tariff is None:
            if len(self._tariffs) >= _MOST_TARIFFS:
                self._tariffs = {}
            tariff = self._tariffs[key] = self._compile(tier, at_epoch_seconds)
        return tariff

    def _compile(self, tier: str | None, at_epoch_seconds: float) -> Tariff:
        if self._model is None:
            return Tariff(self._own_prices, exact=True)
        moment = datetime.fromtimestamp(at_epoch_seconds, UTC)
        tier_is_listed = any(
            tier in variant.when.values()
            and (variant.constraint is None or variant.constraint.active(moment))
            for variant in self._variants
        )
        context = dict.fromkeys(_TIER_FIELDS, tier) if tier and tier_is_listed else None
        listed = vars(self._model.get_prices(moment, context))
        prices = {key: price for key, price in listed.items() if price is not None}
        return Tariff(
            prices | dict(self._own_prices), exact=tier_is_listed or tier in _STANDARD_TIERS
        )
