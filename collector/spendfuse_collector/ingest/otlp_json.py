"""Reads OTLP's JSON encoding. protobuf's own parser would take its hex ids for base64."""

from __future__ import annotations

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from spendfuse_collector.ingest.limits import (
    MAX_ATTRIBUTES,
    MAX_JSON_CONTAINERS,
    MAX_LIST_ITEMS,
    MAX_TEXT_CHARS,
)
from spendfuse_collector.ingest.otlp import (
    Attributes,
    BadBody,
    BadSpan,
    Batch,
    Span,
    TooLarge,
    within_limit,
)

_WRONG_SHAPE = (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError)


def read_batches(body: bytes) -> list[Batch]:
    if body.count(b"{") + body.count(b"[") > MAX_JSON_CONTAINERS:
        raise TooLarge(f"a JSON body may hold {MAX_JSON_CONTAINERS:,} objects and arrays")
    try:
        request = json.loads(body.decode("utf-8-sig", "replace"), object_hook=_compact)
        return within_limit(_batches(request))
    except TooLarge:
        raise
    except _WRONG_SHAPE:
        raise BadBody("the body is not an ExportTraceServiceRequest in JSON") from None


def _batches(request: Any) -> Iterator[Batch]:
    for resource_spans in _list(request, "resourceSpans"):
        resource = _attributes(resource_spans.get("resource") or {})
        for scope_spans in _list(resource_spans, "scopeSpans"):
            scope = (scope_spans.get("scope") or {}).get("name") or ""
            yield Batch(resource, str(scope)[:MAX_TEXT_CHARS], _list(scope_spans, "spans"))


def read_span(span: Any) -> Span:
    try:
        return Span(
            bytes.fromhex(span["traceId"]),
            bytes.fromhex(span["spanId"]),
            bytes.fromhex(span.get("parentSpanId") or ""),
            _integer(span.get("startTimeUnixNano") or 0),
            _integer(span.get("endTimeUnixNano") or 0),
            (span.get("status") or {}).get("code") in (2, "STATUS_CODE_ERROR"),
            _attributes(span),
        )
    except (KeyError, *_WRONG_SHAPE):
        raise BadSpan("its ids are not hex, or a field has the wrong type") from None


def _compact(node: dict[str, Any]) -> Any:
    """Make a pair of each attribute as it is parsed, which takes a quarter of the memory."""
    key = node.get("key")
    if not isinstance(key, str) or "value" not in node or "traceId" in node:
        return node
    try:
        if array := node["value"].get("arrayValue"):
            items = _list(array, "values")[:MAX_LIST_ITEMS]
            return key[:MAX_TEXT_CHARS], tuple(map(_scalar, items))
        return key[:MAX_TEXT_CHARS], _scalar(node["value"])
    except _WRONG_SHAPE:
        # No figure passes as this, so a count that can't be read is not taken for none.
        return key[:MAX_TEXT_CHARS], ()


def _scalar(value: dict[str, Any]) -> Any:
    if isinstance(text := value.get("stringValue"), str):
        return text
    if (number := value.get("intValue")) is not None:
        return _integer(number)
    if (number := value.get("doubleValue")) is not None:
        return float(number)
    return flag if isinstance(flag := value.get("boolValue"), bool) else None


def _integer(value: Any) -> int:
    """A number or a string, which may have an exponent."""
    number = Decimal(value)
    if number.adjusted() > 20 or number != number.to_integral_value():
        raise ValueError("not a 64-bit integer")
    return int(number)


def _attributes(node: Any) -> Attributes:
    pairs = _list(node, "attributes")[-MAX_ATTRIBUTES:]
    return dict(pair for pair in pairs if isinstance(pair, tuple))


def _list(node: Any, name: str) -> list[Any]:
    items = node.get(name)
    if items is not None and not isinstance(items, list):
        raise TypeError(f"{name} is not an array")
    return items or []
