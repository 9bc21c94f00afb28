"""What a call may cost before it is sent, and what each of its requests did cost."""

from __future__ import annotations

import asyncio
import math
import time
from dataclasses import replace
from operator import add
from typing import Any, cast

from spendfuse.guard.calls import Amounts, Call
from spendfuse.guard.demand import Bound, Demand
from spendfuse.langchain.clients import Client
from spendfuse.langchain.interruption import Stopped
from spendfuse.langchain.prompts import PromptSize
from spendfuse.langchain.replies import Reply, StreamedReply
from spendfuse.pricing.book import PriceBook
from spendfuse.pricing.bounds import SERVER_TOOL_INPUT_TOKENS
from spendfuse.pricing.usage import CostSource, Reading, Usage, add_up
from spendfuse.providers.exchange import Exchange

# What a provider is taken to generate while nothing of its reply is being read.
_UNSEEN_TOKENS_A_SECOND = 60
# What a crashed process's call is taken to have generated, at most.
_LIKELY_OUTPUT_TOKENS = 512
_UNHEARD = (asyncio.CancelledError, KeyboardInterrupt, SystemExit, TimeoutError, Stopped)
_FREE: Amounts = (0, 0, 0, 0, 1)

# One request's amounts, and whether more may have been billed for it than they say.
Charge = tuple[Amounts, bool]


def demand_of(book: PriceBook, client: Client, operation: str, size: PromptSize) -> Demand:
    replies = operation != "embeddings"
    cache_writes, media = client.cache_writes or size.asks_caching, size.has_media

    def rates(input_tokens: int) -> Any:
        return book.rates(
            client.provider,
            client.model,
            client.tier,
            input_tokens,
            cache_writes=cache_writes,
            media=media,
            output=replies,
        )

    return Demand(
        size,
        rates,
        (client.output_limit or client.max_output_tokens) if replies else 0,
        client.min_output_tokens,
        client.n * (max(size.parts, 1) if operation == "text_completion" else 1),
        size.parts if operation == "chat" else 0,
        (client.server_tools + client.stored_context) * SERVER_TOOL_INPUT_TOKENS
        + size.extra_tokens(client.model),
        client.server_tools,
    )


class Meter:
    """Adds a call's requests up in its record."""

    __slots__ = ("_book", "_client", "_demand", "_record", "hit_limit", "output_limit", "sent_at")

    def __init__(self, book: PriceBook, client: Client, demand: Demand, record: Call) -> None:
        self.sent_at: float | None = None  # of the request in flight
        self.output_limit = 0  # of that request
        self.hit_limit = False  # the reply ended at that limit
        self._book = book
        self._client = client
        self._demand = demand
        self._record = record

    def start(self, output_limit: int) -> None:
        self.sent_at, self.output_limit = time.monotonic(), output_limit
        self._record.requests += 1

    def likely_total(self, bound: Bound) -> Amounts:
        """What to record for the whole call, should the process die now."""
        likely = bound.likely(min(self.output_limit, _LIKELY_OUTPUT_TOKENS))
        record = self._record
        if record.requests == 1:
            return likely
        earlier = _amounts(record.usage or Usage(), record.cost_nano_usd, record.requests - 1)
        return cast("Amounts", tuple(map(add, earlier, likely)))

    def charge_repeated(self, *, may_be_billed: bool) -> Charge:
        """For a request that the provider's SDK is about to repeat."""
        amounts = self._estimate(None, Reply(), cut=True) if may_be_billed else _FREE
        self.sent_at = None
        return amounts, may_be_billed

    def charge_last(self, exchange: Exchange, reply: Reply, error: BaseException | None) -> Charge:
        reading = exchange.reading()
        if reading is None or (reading.usage is None and reading.billed_nano_usd is None):
            reported = reply.reported()
            if reported is not None and (reading is None or reported.usage is not None):
                reading = reported
                reading.complete &= error is None
        if reading is not None:
            self._take_note(reading, gives_reasons=exchange.requests > 0)

        if reading is not None and reading.complete and (reading.usage or reading.billed_nano_usd):
            nano_usd, source = self._cost(reading)
            charge = self._add(reading.usage or Usage(), nano_usd, source), nano_usd is None
        elif (error is None and exchange.fate != "rejected") or reply.generations:
            charge = self._estimate(reading, reply, cut=error is not None), False
        elif exchange.fate in ("unknown", "accepted") or (
            not exchange.requests and isinstance(error, _UNHEARD)
        ):
            # A stream that was accepted stops when it is closed; a plain call may run to its end.
            stopped = exchange.fate == "accepted" and isinstance(reply, StreamedReply)
            charge = self._estimate(reading, reply, cut=True), not stopped
        else:
            charge = _FREE, False
        self.sent_at = None
        return charge

    def _take_note(self, reading: Reading, *, gives_reasons: bool) -> None:
        self._record.response_model, self._record.response_id = reading.model, reading.response_id
        tokens = reading.usage.output_tokens if reading.usage else None
        if reading.hit_limit or gives_reasons:
            # A much shorter reply met the model's own limit, or the end of its context window.
            self.hit_limit = reading.hit_limit and (
                tokens is None or tokens >= self.output_limit * 0.9
            )
        else:
            self.hit_limit = tokens == self.output_limit  # a custom model may not say why it ended

    def _cost(self, reading: Reading) -> tuple[int | None, CostSource]:
        client = self._client
        reading.tier = reading.tier or client.tier
        return self._book.cost(client.provider, client.model, reading, time.time())

    def _estimate(self, reading: Reading | None, reply: Reply, *, cut: bool) -> Amounts:
        reading = reading or Reading()
        seen = reading.usage or Usage()
        output_tokens = reply.estimated_tokens()
        if cut and self.sent_at is not None:
            unseen_seconds = time.monotonic() - self.sent_at - reply.reading_seconds
            unseen = math.ceil(unseen_seconds * _UNSEEN_TOKENS_A_SECOND)
            most = self.output_limit * self._demand.replies
            output_tokens = max(output_tokens, min(output_tokens + unseen, most))
        usage = replace(
            seen,
            input_tokens=seen.input_tokens or self._demand.size.estimate(),
            output_tokens=max(seen.output_tokens, output_tokens),
        )
        guess = replace(reading, usage=usage, billed_nano_usd=None, passes=(), complete=True)
        nano_usd, _ = self._cost(guess)
        return self._add(usage, nano_usd, "unpriced" if nano_usd is None else "estimated")

    def _add(self, usage: Usage, nano_usd: int | None, source: CostSource) -> Amounts:
        """The call is as uncertain as its least certain request."""
        record = self._record
        if record.usage is None:
            record.usage, record.cost_nano_usd, record.cost_source = usage, nano_usd, source
        else:
            record.usage = add_up((record.usage, usage))
            if nano_usd is None or record.cost_nano_usd is None:
                record.cost_nano_usd, record.cost_source = None, "unpriced"
            else:
                record.cost_nano_usd += nano_usd
                record.cost_source = "estimated" if record.cost_source == "estimated" else source
        return _amounts(usage, nano_usd, 1)


def _amounts(usage: Usage, nano_usd: int | None, requests: int) -> Amounts:
    tokens_in, tokens_out = usage.input_tokens, usage.output_tokens
    return (nano_usd or 0, tokens_in + tokens_out, tokens_in, tokens_out, requests)
