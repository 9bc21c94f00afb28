"""Makes a checked, priced ledger entry of a model span."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, get_args

from spendfuse.pricing.book import PriceBook
from spendfuse.pricing.catalog import find_provider
from spendfuse.pricing.usage import CostSource, Reading, Usage
from spendfuse.rules.measures import NANO_PER_USD
from spendfuse.rules.model import RuleSet
from spendfuse.wire import attributes as names
from spendfuse_collector.ingest import limits
from spendfuse_collector.ingest.dialects import (
    DIALECTS,
    FACTS,
    INPUT_WITHOUT_CACHE,
    OURS,
    SDK_SCOPE,
    USAGE_PART_WORDS,
    Dialect,
)
from spendfuse_collector.ingest.labels import (
    Source,
    as_text,
    json_object,
    label_sources,
    read_labels,
)
from spendfuse_collector.ingest.otlp import Attributes, BadSpan, Batch, Span
from spendfuse_collector.store.entries import NANOSECONDS, Entry

_TOKEN_FACTS = tuple(USAGE_PART_WORDS)
_SOURCES = get_args(CostSource)
_OUTCOMES = ("ok", "error", "refused", "cut", "cancelled")
_OUR_REFUSALS = ("BudgetExceeded", "Killed")
_NO_TRACE, _NO_SPAN = bytes(16), bytes(8)
_MAX_NANO_USD = limits.MAX_COST_USD * NANO_PER_USD
# A prompt may take an attribute a message; such layouts seldom recur.
_CACHED_KEYS = 64


class _Sender(NamedTuple):
    """What the spans of one batch share."""

    service: str | None
    labels: dict[str, str]
    providers_without_cache: tuple[str, ...]
    is_sdk: bool


class _Layout(NamedTuple):
    """How to read the spans that have one list of attribute names."""

    dialect: Dialect
    facts: list[tuple[str, str]]
    labels: list[Source]


class SpanReader:
    def __init__(self, rules: RuleSet) -> None:
        self.rules = rules
        self._book = PriceBook(rules)
        self._label_keys = rules.label_keys()
        self._cached_layout: Callable[[tuple[str, ...]], _Layout | None]
        self._cached_layout = lru_cache(512)(self._layout)
        self._provider = lru_cache(1024)(self._find_provider)
        self._resource_sources = lru_cache(64)(
            lambda keys: label_sources(keys, self._label_keys, explicit_only=False)
        )

    def read_all(
        self, batches: Iterable[Batch], decode: Callable[[Any], Span], rejected: Counter[str]
    ) -> Iterator[Entry | None]:
        """Something for each span: None if it is not a model call, or is added to `rejected`."""
        now = time.time()
        for batch in batches:
            sender = self._sender(batch)
            for encoded in batch.spans:
                try:
                    yield self._read(decode(encoded), sender, now)
                except BadSpan as reason:
                    rejected[str(reason)] += 1
                    yield None

    def _sender(self, batch: Batch) -> _Sender:
        resource = batch.resource
        labels = read_labels(resource, self._resource_sources(tuple(resource)[:_CACHED_KEYS]))
        made_by = f"{resource.get('telemetry.sdk.name')} {batch.scope}".lower()
        providers = [p for word, of in INPUT_WITHOUT_CACHE.items() if word in made_by for p in of]
        service, is_sdk = (
            as_text(resource.get("service.name")),
            SDK_SCOPE.match(batch.scope.lower()),
        )
        return _Sender(service, labels, tuple(providers), bool(is_sdk))

    def _read(self, span: Span, sender: _Sender, now: float) -> Entry | None:
        attributes = span.attributes
        keys = tuple(attributes)
        layout = self._cached_layout(keys) if len(keys) <= _CACHED_KEYS else self._layout(keys)
        if layout is None:
            return None
        operation: str | None = "chat"
        if (operations := layout.dialect.operations) is not None:
            operation = operations.get(str(attributes[layout.dialect.kind_key]).lower())
        if operation is None:
            return None
        facts = {fact: attributes[key] for fact, key in layout.facts}
        labels = read_labels(attributes, layout.labels)
        entry = _identified(span, labels, now)
        if "response_model" in facts:
            entry.response_model = as_text(facts["response_model"])
        if "response_id" in facts:
            entry.response_id = as_text(facts["response_id"])
        if "error_type" in facts:
            entry.error_type = as_text(facts["error_type"])
        if layout.dialect is not OURS:
            for name, value in sender.labels.items():
                labels.setdefault(name, value)
        if "service" not in labels and sender.service:
            labels["service"] = sender.service
        if "model" not in labels and (
            model := as_text(facts.get("request_model")) or entry.response_model
        ):
            labels["model"] = model
        if "provider" not in labels:
            named, server = as_text(facts.get("provider")), as_text(facts.get("server"))
            if provider := self._provider(named or "", server, labels.get("model", "")):
                labels["provider"] = provider
        if type(most := facts.get("output_limit")) is int and 0 < most <= limits.MAX_TOKENS:
            entry.output_limit = most
        usage = _usage(facts, labels.get("provider") in sender.providers_without_cache)
        if usage:
            entry.input_tokens, entry.output_tokens = usage.input_tokens, usage.output_tokens
            entry.cache_read_tokens = usage.cache_read_tokens
            entry.cache_write_tokens = usage.cache_write_tokens
            entry.reasoning_tokens = usage.reasoning_tokens
        if layout.dialect is OURS and _read_ours(entry, attributes):
            return entry
        if layout.dialect is not OURS:
            # Another instrumentor's view of a call that we refused, and report ourselves.
            if usage is None and (entry.error_type or "").endswith(_OUR_REFUSALS):
                return None
            entry.ours, entry.from_sdk, entry.operation = False, sender.is_sdk, operation
            entry.outcome = "error" if span.failed or entry.error_type else "ok"
        self._price(entry, facts, usage)
        return entry

    def _layout(self, keys: tuple[str, ...]) -> _Layout | None:
        present = set(keys)
        dialect = next((dialect for dialect in DIALECTS if dialect.kind_key in present), None)
        if dialect is None:
            return None
        facts = {fact: key for fact, of in FACTS.items() for key in of[::-1] if key in present}
        sources = label_sources(present, self._label_keys, explicit_only=dialect is OURS)
        return _Layout(dialect, list(facts.items()), sources)

    def _find_provider(self, named: str, server: str | None, model: str) -> str:
        """By the name that a program's own `provider` label would have."""
        # The Vercel AI SDK adds the API: openai.chat.
        client = named.lower() if find_provider(named) else named.lower().partition(".")[0]
        return self._book.provider_for(client, server and f"https://{server}/", model)

    def _price(self, entry: Entry, facts: dict[str, Any], usage: Usage | None) -> None:
        # Some senders write a cost of 0 for a model that they don't know.
        cost: int | None = (
            _stated_cost(facts) if "cost_usd" in facts or "cost_parts" in facts else 0
        )
        if not cost and usage and usage.makes_sense():
            tier = as_text(facts.get("tier"))
            cost, entry.cost_source = self._book.cost(
                entry.labels.get("provider", ""),
                entry.labels.get("model", ""),
                Reading(usage, entry.response_model, tier=tier, complete=True),
                entry.ended_ns / NANOSECONDS,
            )
        elif not cost and entry.outcome == "ok":
            entry.cost_source = "unpriced"
        entry.cost_nano_usd = _count(cost or 0, "cost", _MAX_NANO_USD)


def _identified(span: Span, labels: dict[str, str], now: float) -> Entry:
    trace_id, span_id, parent_span_id, started_ns, ended_ns, _, _ = span
    if len(trace_id) != 16 or len(span_id) != 8 or trace_id == _NO_TRACE or span_id == _NO_SPAN:
        raise BadSpan("its trace id or span id is missing or has the wrong length")
    if not -limits.MAX_AHEAD_SECONDS < now - ended_ns // NANOSECONDS < limits.MAX_AGE_SECONDS:
        raise BadSpan("it ended over a day ahead or five years ago; check the sender's clock")
    if len(parent_span_id) != 8 or parent_span_id in (_NO_SPAN, span_id):
        parent_span_id = b""
    if not 0 < started_ns <= ended_ns:
        started_ns = ended_ns
    return Entry(ended_ns, trace_id, span_id, trace_id.hex(), labels, started_ns, parent_span_id)


def _usage(facts: dict[str, Any], input_without_cache: bool) -> Usage | None:
    if "usage_parts" in facts:
        facts = _summed_parts(json_object(facts["usage_parts"])) | facts
    if facts.get("input_tokens") is None and facts.get("output_tokens") is None:
        return None
    tokens_in, tokens_out, read, written, reasoning = [
        0 if value is None else _count(value, "token count", limits.MAX_TOKENS)
        for value in map(facts.get, _TOKEN_FACTS)
    ]
    # A part that is larger than its whole was not counted in it.
    if input_without_cache or read + written > tokens_in:
        tokens_in += read + written
    if reasoning > tokens_out:
        tokens_out += reasoning
    return Usage(tokens_in, tokens_out, read, written, reasoning)


def _summed_parts(parts: dict[str, Any]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for name, value in parts.items():
        # OpenAI's own form nests details, which their total already holds.
        is_detail = isinstance(value, dict)
        for part, amount in value.items() if is_detail else [(name, value)]:
            facts = _TOKEN_FACTS[2:] if is_detail else _TOKEN_FACTS
            for fact in facts:
                if amount is not None and any(word in part for word in USAGE_PART_WORDS[fact]):
                    count = _count(amount, "token count", limits.MAX_TOKENS)
                    totals[fact] = totals.get(fact, 0) + count
    return totals


def _stated_cost(facts: dict[str, Any]) -> int:
    amounts = [facts.get("cost_usd")]
    if amounts == [None] and "cost_parts" in facts:
        parts = json_object(facts["cost_parts"])
        amounts = [parts["total"]] if "total" in parts else list(parts.values())
    usd = [_figure(amount, "cost", limits.MAX_COST_USD) for amount in amounts if amount is not None]
    return round(sum(usd) * NANO_PER_USD)


def _read_ours(entry: Entry, attributes: Attributes) -> bool:
    """Fill in what only our own spans say. False if the span has yet to be priced."""
    get = attributes.get
    entry.outcome = get(names.OUTCOME, "")
    if entry.outcome not in _OUTCOMES:
        raise BadSpan(f"its {names.OUTCOME} is not one of {', '.join(_OUTCOMES)}")
    entry.operation = as_text(get(names.OPERATION)) or "chat"
    entry.run_id = as_text(get(names.RUN_ID)) or entry.run_id
    if (requests := get(names.REQUESTS)) is not None:
        entry.requests = _count(requests, "count of requests", limits.MAX_REQUESTS)
    elif entry.outcome == "refused" or entry.operation == "invoke_workflow":
        entry.requests = 0
    if names.RULE in attributes or names.CAUSE in attributes:
        entry.rule = as_text(get(names.RULE))
        entry.action = as_text(get(names.ACTION))
        entry.cause = as_text(get(names.CAUSE))
    entry.leases, entry.crossed = _texts(get(names.LEASES)), _texts(get(names.CROSSED))
    if isinstance(shape := get(names.SHAPE), str) and len(shape) <= limits.MAX_SHAPE_CHARS:
        entry.shape = shape if shape.isprintable() else None
    source, cost = get(names.COST_SOURCE, ""), get(names.COST_NANO_USD)
    if source in _SOURCES:
        entry.cost_source = source
    if cost is not None and source != "unpriced":
        entry.cost_nano_usd = _count(cost, "cost", _MAX_NANO_USD)
    return cost is not None or source in ("unpriced", "cache")


def _texts(value: Any) -> tuple[str, ...]:
    if type(value) is not tuple:
        return ()
    most = limits.MAX_ITEM_CHARS
    return tuple([v for v in value if type(v) is str and 0 < len(v) <= most and v.isprintable()])


def _count(value: Any, what: str, most: int) -> int:
    if type(value) is int and 0 <= value <= most:
        return value
    return round(_figure(value, what, most))


def _figure(value: Any, what: str, most: int) -> float:
    if type(value) in (int, float, str):
        with contextlib.suppress(ValueError, OverflowError):
            if 0 <= float(value) <= most:
                return float(value)
    raise BadSpan(f"its {what} is negative, absurdly large or not a number")
