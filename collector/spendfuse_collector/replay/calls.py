"""A call to replay, and what it asks of the guard."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from spendfuse.guard.calls import Amounts
from spendfuse.guard.demand import UNKNOWN_MAX_OUTPUT_TOKENS, Demand
from spendfuse.pricing.book import PriceBook, Rates
from spendfuse.pricing.usage import Reading, Usage
from spendfuse.wire.shape import unpack
from spendfuse_collector.store.entries import Entry

# The guard bounds a prompt from its text. On English and code, that comes to about this.
_BOUND_PER_BYTE = 0.45
_BOUND_PER_TOKEN = 2
_BOUND_PER_CHAT_REQUEST = 264


def input_bound(entry: Entry) -> int:
    """About what the guard took a past call's input tokens to be at most."""
    bound = entry.input_tokens * _BOUND_PER_TOKEN
    if entry.shape and (shape := unpack(entry.shape)):
        bound = round((shape.fixed_size + shape.conversation_size) * _BOUND_PER_BYTE)
    return bound + (_BOUND_PER_CHAT_REQUEST if entry.operation == "chat" else 0)


@dataclass(slots=True)
class PlannedCall:
    """A call as it would go with no rules."""

    at: float  # its start, in epoch seconds
    labels: Mapping[str, str]
    run_id: str
    usage: Usage
    input_bound: int  # what the guard takes its input tokens to be at most
    cost_nano_usd: int | None  # None: unpriced
    operation: str = "chat"
    output_limit: int = 0  # the request's own; 0 for none
    requests: int = 1
    seconds: float = 0.0
    messages: int = 1
    branch: bool = False

    @property
    def provider(self) -> str:
        return self.labels.get("provider", "")

    @property
    def model(self) -> str:
        return self.labels.get("model", "")

    @property
    def amounts(self) -> Amounts:
        tokens_in, tokens_out = self.usage.input_tokens, self.usage.output_tokens
        return self.cost_nano_usd or 0, tokens_in + tokens_out, tokens_in, tokens_out, self.requests

    def price(self, book: PriceBook) -> int | None:
        return book.cost(self.provider, self.model, Reading(self.usage), self.at)[0]

    def changed(
        self,
        book: PriceBook,
        *,
        model: str | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
    ) -> PlannedCall:
        """The same call to another model, or with fewer tokens, at what it would then cost."""
        call = replace(self, usage=(usage := replace(self.usage)))
        if model is not None:
            call.labels = {**self.labels, "model": model}
        if input_tokens is not None:
            call.input_bound = self.input_bound * input_tokens // max(usage.input_tokens, 1)
            # A history that has lost its start no longer matches what the provider cached.
            usage.input_tokens, usage.cache_read_tokens = input_tokens, 0
            usage.cache_write_tokens = min(usage.cache_write_tokens, input_tokens)
        if output_tokens is not None:
            usage.output_tokens = output_tokens
            usage.reasoning_tokens = min(usage.reasoning_tokens, output_tokens)
        # In proportion, which keeps what the list doesn't show: a discount, a tier, a fee.
        before, after = self.price(book), call.price(book)
        if self.cost_nano_usd is None or after is None:
            call.cost_nano_usd = after if model else self.cost_nano_usd
        elif before:
            call.cost_nano_usd = self.cost_nano_usd * after // before
        return call

    def demand(self, book: PriceBook) -> Demand:
        size = _Size(self.input_bound, self.usage.input_tokens)
        if self.cost_nano_usd is not None and not self.amounts[1]:
            whole = Rates(0, 0, self.cost_nano_usd, 0)  # known only by its cost
            return Demand(size, lambda _: whole, 0, messages=self.messages)
        provider, model = self.provider, self.model
        writes = self.usage.cache_write_tokens > 0
        output_tokens = (
            self.output_limit or book.max_output_tokens(model) or UNKNOWN_MAX_OUTPUT_TOKENS
        )
        return Demand(
            size,
            lambda tokens: book.rates(
                provider, model, None, tokens, cache_writes=writes, media=False
            ),
            0 if self.operation == "embeddings" else max(output_tokens, self.usage.output_tokens),
            messages=self.messages,
        )


class _Size(NamedTuple):
    quick_bound: int
    tokens: int

    def tight_bound(self) -> int:
        return self.quick_bound

    def estimate(self) -> int:
        return self.tokens
