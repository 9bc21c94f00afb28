"""Finds providers and models in the price list that genai-prices ships."""

from __future__ import annotations

import functools
import gc
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from spendfuse.pricing.refresh import start_refreshing_if_asked

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo, Provider

# Runs models on the user's own machine, so nobody bills.
LOCAL = "local"
_LOCAL_RUNTIMES = frozenset({LOCAL, "ollama"})

# langchain-core's stand-ins for tests. A subclass that names a real model has that one's price.
_FAKE_EMBEDDINGS = frozenset({"FakeEmbeddings", "DeterministicFakeEmbedding"})

# The clients of these two are used for everybody's models, so their name says little.
OPEN_PROTOCOLS = frozenset({"openai", "anthropic"})

# Tried in turn for a name that doesn't show its maker, such as `text-embedding-3-small`.
_MAKERS = ("openai", "anthropic", "google", "mistral", "cohere", "aws", "perplexity")

# What OpenTelemetry's conventions and LangChain call providers, where the list doesn't know it.
_ALIASES = {"x_ai": "x-ai", "az.ai.openai": "azure", "az.ai.inference": "azure"}
_BEDROCK_MANTLE = re.compile(r"https://bedrock-mantle\.[a-z0-9-]+\.api\.aws(/|$)")


@functools.cache
def _load() -> Callable[[], DataSnapshot]:
    # The list is tens of thousands of lasting objects: collecting among them doubles the time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        from genai_prices.data_snapshot import get_snapshot

        get_snapshot()
    finally:
        if collecting:
            gc.enable()
    start_refreshing_if_asked()
    return get_snapshot


def price_list() -> DataSnapshot:
    """The list in force, loaded on first use. A refresh replaces it."""
    return _load()()


def is_local(provider: str) -> bool:
    return provider.lower() in _LOCAL_RUNTIMES


def is_free(provider: str, model: str) -> bool:
    return is_local(provider) or model in _FAKE_EMBEDDINGS


def find_provider(name: str) -> Provider | None:
    # The list's own look-ups remember every name asked for, without limit.
    providers = price_list().providers
    from genai_prices.data_snapshot import find_provider_by_id

    name = name.lower()
    name = "azure" if name.startswith("azure") else _ALIASES.get(name, name)
    return find_provider_by_id(providers, name)


def provider_at(url: str) -> Provider | None:
    if _BEDROCK_MANTLE.match(url):
        return find_provider("aws")
    return next((p for p in price_list().providers if re.match(p.api_pattern, url)), None)


def find_model(provider: Provider, name: str) -> ModelInfo | None:
    providers = price_list().providers
    # Google names a model by its path: `models/x`, `publishers/google/models/x`.
    bare_name = name.rpartition("models/")[2]
    return provider.find_model(name, all_providers=providers) or (
        provider.find_model(bare_name, all_providers=providers) if bare_name != name else None
    )


def find_at_maker(name: str) -> tuple[Provider, ModelInfo] | None:
    """The model in its maker's list. Gateways put a prefix on names: `openai/gpt-4o`."""
    providers = price_list().providers
    for spelling in dict.fromkeys((name.lower(), name.lower().rpartition("/")[2])):
        named = [p for p in providers if p.model_match and p.model_match.is_match(spelling)]
        for provider in (*named, *filter(None, map(find_provider, _MAKERS))):
            if model := provider.find_model(spelling):
                return provider, model
    return None


def find_listed(provider_name: str, name: str) -> tuple[Provider, ModelInfo] | None:
    """The model at the provider that bills for it; at its maker, if we can't tell who that is."""
    provider = find_provider(provider_name)
    if provider and (model := find_model(provider, name)):
        return provider, model
    return find_at_maker(name) if provider is None or provider.id in OPEN_PROTOCOLS else None
