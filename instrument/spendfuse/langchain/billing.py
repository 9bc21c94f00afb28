"""What one request may cost before it is sent, and what it did cost afterwards."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any, NamedTuple

from spendfuse.guard.calls import Amounts
from spendfuse.guard.demand import Demand
from spendfuse.langchain.clients import Client
from spendfuse.langchain.prompts import measure
from spendfuse.langchain.replies import Reply, tokens_while_open
from spendfuse.pricing.book import PriceBook
from spendfuse.pricing.bounds import SERVER_TOOL_INPUT_TOKENS
from spendfuse.pricing.usage import CostSource, Reading, Usage, add_up


class Bill(NamedTuple):
    usage: Usage | None = None
    nano_usd: int | None = 0  # None: unpriced
    source: CostSource = "list"

    def amounts(self, requests: int) -> Amounts:
        usage = self.usage
        if usage is None:
            return (self.nano_usd or 0, 0, 0, 0, requests)
        tokens_in, tokens_out = usage.input_tokens, usage.output_tokens
        return (self.nano_usd or 0, tokens_in + tokens_out, tokens_in, tokens_out, requests)

    def plus(self, later: Bill) -> Bill:
        """With a later request of the same call. The less certain source stands."""
        if self.usage is None:
            return later
        if later.usage is None:
            return self
        usage = add_up((self.usage, later.usage))
        if self.nano_usd is None or later.nano_usd is None:
            return Bill(usage, None, "unpriced")
        source = "estimated" if self.source == "estimated" else later.source
        return Bill(usage, self.nano_usd + later.nano_usd, source)


NO_BILL = Bill()


def demand_of(
    book: PriceBook, client: Client, operation: str, prompt: Any, kwargs: dict[str, Any]
) -> Demand:
    size = measure(prompt, kwargs)
    cache_writes, media = client.cache_writes or size.asks_caching, size.has_media
    demand = Demand(
        size,
        lambda input_tokens: book.rates(
            client.provider,
            client.model,
            client.tier,
            input_tokens,
            cache_writes=cache_writes,
            media=media,
            output=operation != "embeddings",
        ),
        client.output_limit or client.max_output_tokens,
        client.min_output_tokens,
        client.n,
        len(prompt) if operation == "chat" else 0,
        (client.server_tools + client.stored_context) * SERVER_TOOL_INPUT_TOKENS,
        client.server_tools,
    )
    if operation == "embeddings":
        demand.output_tokens = 0
    elif operation == "text_completion" and not isinstance(prompt, str):
        demand.replies *= max(len(prompt), 1)
    return demand


def priced(book: PriceBook, client: Client, reading: Reading) -> Bill:
    reading.tier = reading.tier or client.tier
    return Bill(reading.usage, *book.cost(client.provider, client.model, reading, time.time()))


def estimated(
    book: PriceBook,
    client: Client,
    reading: Reading | None,
    demand: Demand,
    reply: Reply,
    *,
    open_seconds: float,
    most_output_tokens: int,
) -> Bill:
    """For a request without a final usage. `open_seconds` is 0 if its whole reply was read."""
    reading = reading or Reading()
    seen = reading.usage or Usage()
    unread = min(tokens_while_open(open_seconds), most_output_tokens)
    usage = replace(
        seen,
        input_tokens=seen.input_tokens or demand.size.estimate(),
        output_tokens=max(seen.output_tokens, reply.estimated_tokens(), unread),
    )
    guess = replace(reading, usage=usage, billed_nano_usd=None, passes=(), complete=True)
    bill = priced(book, client, guess)
    return bill if bill.nano_usd is None else bill._replace(source="estimated")
