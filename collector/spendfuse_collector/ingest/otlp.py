"""Unpacks an OTLP/HTTP body, protobuf or JSON, into plain spans."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from spendfuse_collector.ingest.limits import MAX_BODY_BYTES, MAX_SPANS

JSON = "application/json"
PROTOBUF = "application/x-protobuf"

# A value is a str, int, float or bool, a tuple of those, or None for any other kind.
Attributes = dict[str, Any]


class BadBody(ValueError):
    """Not an export request."""


class TooLarge(ValueError):
    """Past one of the limits on a request."""


class BadSpan(ValueError):
    """One span can't be counted. The message holds none of its text."""


class Span(NamedTuple):
    trace_id: bytes
    span_id: bytes
    parent_span_id: bytes
    started_ns: int
    ended_ns: int
    failed: bool
    attributes: Attributes


class Batch(NamedTuple):
    """The spans of one instrumentation scope of one resource, still encoded."""

    resource: Attributes
    scope: str
    spans: list[Any]


def gunzip(body: bytes, limit_bytes: int = MAX_BODY_BYTES) -> bytes:
    """Stops at the limit, however much more there is."""
    try:
        unpacked = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit_bytes + 1)
    except (OSError, EOFError, zlib.error):
        raise BadBody("the body is not valid gzip") from None
    if len(unpacked) > limit_bytes:
        raise TooLarge(f"unpacked, the body is over the limit of {limit_bytes // 2**20} MiB")
    return unpacked


def within_limit(batches: Iterator[Batch]) -> list[Batch]:
    found, spans = [], 0
    for batch in batches:
        found.append(batch)
        spans += len(batch.spans) or 1
        if spans > MAX_SPANS:
            raise TooLarge(f"a request may hold {MAX_SPANS:,} spans")
    return found
