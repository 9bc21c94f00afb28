"""Says who bills for a call, what it may cost, and what it did cost."""

from __future__ import annotations

import functools
import time
from decimal import Decimal
from typing import TYPE_CHECKING

from spendfuse.pricing import catalog
from spendfuse.pricing.listing import PERIOD_SECONDS, Listing
from spendfuse.pricing.tariff import ATTO_PER_NANO, Rates
from spendfuse.pricing.usage import CostSource, Reading

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

    from spendfuse.rules.model import RuleSet
    from spendfuse.rules.prices import Price

__all__ = ["PriceBook", "Rates"]

# Names come from programs and from other people's spans, so what is remembered is bounded.
_MOST_NAMES = 2048
_LONGEST_NAME = 512

_RATE_NAMES = ("input", "output", "cache_read", "cache_write", "cache_write_1h")
# The list gives no rates both for a free model and for one whose price was never published.
_GIVES_MODELS_AWAY = frozenset({"google", "openai", "openrouter", "github-copilot"})


class PriceBook:
    def __init__(self, rules: RuleSet) -> None:
        self._rules = rules
        self._prices = {name.lower(): price for name, price in rules.prices.items()}
        self._url_prefixes = sorted(rules.providers.items(), key=lambda item: -len(item[0]))
        self._price_list: object = None
        self._listing = functools.lru_cache(_MOST_NAMES)(self._find_listing)
        self._served = functools.lru_cache(_MOST_NAMES)(self._find_served)
        self.provider_for = functools.lru_cache(_MOST_NAMES)(self._find_provider)

    def cost(
        self, provider: str, request_model: str, reading: Reading, at_epoch_seconds: float
    ) -> tuple[int | None, CostSource]:
        """Nano-dollars, or None if they are not known, and how they were found."""
        billed = reading.billed_nano_usd
        # Gateways say 0 when they don't know. Azure passes on xAI's figure, but sets its own price.
        if billed is not None and provider != "azure" and (billed or provider == "openrouter"):
            return billed, "provider"
        self._notice_refresh()
        served, exact = self._served(provider, request_model, reading.model)
        if served is None or reading.usage is None:
            return None, "unpriced"
        total = 0
        for model, usage in reading.passes or ((None, reading.usage),):
            listing = self._listing(provider, model) if model else served
            if listing is None:
                listing, exact = served, False
            if usage.output_tokens and not listing.prices_output:
                return None, "unpriced"
            atto, pass_is_exact = listing.tariff(reading.tier, at_epoch_seconds).charge(usage)
            total += atto
            exact = exact and pass_is_exact
        if not exact and not total:
            return None, "unpriced"
        return (total + ATTO_PER_NANO // 2) // ATTO_PER_NANO, "list" if exact else "estimated"

    def rates(
        self,
        provider: str,
        model: str,
        tier: str | None,
        input_tokens: int,
        *,
        cache_writes: bool = True,
        media: bool = True,
        output: bool = True,
    ) -> Rates | None:
        """The most that a request sent now can be charged; None if the model has no price.

        Say `cache_writes=False` of a request that asks for no caching, and `media=False` of one
        that is all text, to leave those rates out; and `output=False` of embeddings.
        """
        self._notice_refresh()
        listing = self._listing(provider, model)
        if listing is None or (output and not listing.prices_output):
            return None
        now = time.time()
        return _dearest_rates(
            listing,
            tier,
            now - now % PERIOD_SECONDS,
            listing.tariff(tier, now).band(input_tokens),
            cache_writes or listing.writes_cache_unasked,
            media,
        )

    def has_own_price(self, model: str) -> bool:
        return model.lower() in self._prices

    def max_output_tokens(self, model: str) -> int | None:
        """The model's largest reply, if `prices` gives it."""
        if not self._prices:
            return None
        limits = (price.max_output_tokens for price in self._entries(model)[0].values())
        return next(filter(None, limits), None)

    def problems(self) -> list[tuple[tuple[str, ...], str]]:
        """Names in `prices` and `providers` that mean nothing, each with its place in the file."""
        found: list[tuple[tuple[str, ...], str]] = []
        for url, name in self._rules.providers.items():
            if not catalog.is_local(name) and catalog.find_provider(name) is None:
                known = ", ".join(sorted(p.id for p in catalog.price_list().providers))
                message = f"unknown provider `{name}`; use `local`, or one of {known}"
                found.append((("providers", url), message))
        for name, price in self._rules.prices.items():
            providers = ("", *(provider.id for provider in catalog.price_list().providers))
            if any(self._find_listing(provider, name) for provider in providers):
                continue
            if price.like:
                found.append((("prices", name, "like"), f"no price is known for `{price.like}`"))
            else:
                found.append((("prices", name), "needs `like: MODEL`, or `input` and `output`"))
        return found

    def _notice_refresh(self) -> None:
        if (price_list := catalog.price_list()) is not self._price_list:
            self._price_list = price_list
            self._listing.cache_clear()
            self._served.cache_clear()

    def _find_provider(self, client: str, url: str | None, model: str) -> str:
        """Who bills for `model`, asked of `url` through the client library of `client`."""
        for prefix, name in self._url_prefixes:
            if url and _is_under(url, prefix):
                provider = catalog.find_provider(name)
                return provider.id if provider else name
        if catalog.is_local(client):
            return client
        if url and (provider := catalog.provider_at(url)):
            return provider.id
        provider = catalog.find_provider(client)
        if provider and not (url and provider.id in catalog.OPEN_PROTOCOLS):
            return provider.id
        listed = catalog.find_listed(client, model)
        return listed[0].id if listed else provider.id if provider else client

    def _find_served(
        self, provider: str, request_model: str, response_model: str | None
    ) -> tuple[Listing | None, bool]:
        """The prices of the model that answered, and whether they surely are that model's."""
        asked = self._listing(provider, request_model)
        if not response_model:
            return asked, True
        if asked and (
            self.has_own_price(request_model)
            # Bedrock's price depends on the region prefix, which only the request has.
            or provider == "aws"
            # Azure answers with this family name for GPT-4 Turbo too.
            or (provider, response_model) == ("azure", "gpt-4")
        ):
            return asked, True
        if answered := self._listing(provider, response_model):
            return answered, True
        return asked, request_model in response_model or response_model in request_model

    def _entries(self, name: str) -> tuple[dict[str, Price], str]:
        """The entries of `prices` along the chain of `like`, and the name at which it ends."""
        entries: dict[str, Price] = {}
        while (key := name.lower()) not in entries and (price := self._prices.get(key)):
            entries[key] = price
            name = price.like or name
        return entries, name

    def _find_listing(self, provider: str, name: str) -> Listing | None:
        if len(name) > _LONGEST_NAME:
            return None
        entries, listed_name = self._entries(name)
        is_like = any(price.like for price in entries.values())
        is_free = catalog.is_free(provider, name) and not is_like
        listed = None if is_free else catalog.find_listed(provider, listed_name)
        if is_like and not listed:
            listed = catalog.find_at_maker(listed_name)
        if listed and not _has_rates(*listed):
            listed = None
        # A rate agreed for a model holds for its dated versions.
        if listed and (price := self._prices.get(key := listed[1].id.lower())):
            entries.setdefault(key, price)

        own: dict[str, Decimal] = {}
        for price in reversed(entries.values()):
            rates = {f"{rate}_mtok": getattr(price, rate) for rate in _RATE_NAMES}
            own |= {key: rate for key, rate in rates.items() if rate is not None}
        if listed or "input_mtok" in own or (is_free and not own):
            return Listing(listed, own)
        return None


@functools.lru_cache(_MOST_NAMES)
def _dearest_rates(
    listing: Listing, tier: str | None, period: float, tokens: int, cache_writes: bool, media: bool
) -> Rates:
    # The call may be served in the standard tier after all, and may end in the next period.
    choices = [
        listing.tariff(served_tier, moment).dearest(tokens, cache_writes, media)
        for served_tier in {tier, None}
        for moment in (period, period + PERIOD_SECONDS)
    ]
    return Rates(*map(max, zip(*choices, strict=True)))


def _is_under(url: str, prefix: str) -> bool:
    """`https://host/groq` takes in `/groq/v1` but not `/groq2`, and port 80 is not port 8080."""
    return url.lower().startswith(prefix.lower()) and url[len(prefix) :][:1] in ("", "/", "?")


def _has_rates(provider: Provider, model: ModelInfo) -> bool:
    periods = [p.prices for p in model.prices] if isinstance(model.prices, list) else [model.prices]
    keys = {key for prices in periods for key, price in vars(prices).items() if price is not None}
    if keys:  # some models are sold by the page or by the hour, which no token count tells
        return not keys.isdisjoint(("input_mtok", "output_mtok", "requests_kcount"))
    return provider.id in _GIVES_MODELS_AWAY or model.id.endswith(":free")
