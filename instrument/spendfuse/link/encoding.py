"""Turns calls into OTLP. Protobuf messages concatenate, so each part is encoded only once."""

from __future__ import annotations

import marshal
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span, Status

from spendfuse.guard.calls import Call
from spendfuse.link.lease import Lease
from spendfuse.pricing.usage import Usage
from spendfuse.telemetry.attributes import call_attributes, fixed_attributes, span_name
from spendfuse.wire import attributes as names

# Keys of the length-delimited fields that nest a span in a request.
_SPANS, _SCOPE_SPANS, _RESOURCE_SPANS = b"\x12", b"\x12", b"\x0a"
_MARSHAL_VERSION = 2  # every Python reads it, and it is the quickest to write
# Attributes whose values seldom change from one call to the next.
_STEADY = (names.OUTCOME, names.COST_SOURCE, names.RESPONSE_MODEL)


def encode_span(call: Call) -> bytes:
    """An ended call, ready to be joined with others by `encode_request`."""
    fixed = call.memo.get("otlp")
    if fixed is None:
        span = Span(name=_valid(span_name(call)), kind=Span.SPAN_KIND_CLIENT)
        fixed = call.memo["otlp"] = _with_attributes(span, fixed_attributes(call).items())
    attributes = call_attributes(call)
    leases = attributes.pop(names.LEASES, ())
    steady = _steady_attributes(*[attributes.pop(name, None) for name in _STEADY], *leases)  # type: ignore[misc]
    span = Span(
        trace_id=call.trace_id.to_bytes(16),
        span_id=call.span_id.to_bytes(8),
        parent_span_id=call.parent_span_id.to_bytes(8) if call.parent_span_id else b"",
        start_time_unix_nano=call.started_ns,
        end_time_unix_nano=call.ended_ns,
    )
    if call.error_type:
        span.status.code = Status.STATUS_CODE_ERROR
    return _field(_SPANS, _with_attributes(span, attributes.items()) + fixed + steady)


def encode_request(service: str, spans: Sequence[bytes]) -> bytes:
    """An `ExportTraceServiceRequest`."""
    resource, scope = ResourceSpans(), ScopeSpans()
    resource.resource.attributes.add(key="service.name").value.string_value = _valid(service)
    scope.scope.name = "spendfuse"
    scope_spans = _field(_SCOPE_SPANS, b"".join((scope.SerializeToString(), *spans)))
    return _field(_RESOURCE_SPANS, resource.SerializeToString() + scope_spans)


def encode_hold(call: Call, sent_ns: int) -> bytes:
    """All that `write_off` needs. Most are never read, so it is far cheaper than a span."""
    # After a retry the estimate covers earlier requests too, so all of this hold is to be kept.
    first_request = call.estimate[-1] <= 1
    holds = [
        (account.number, held, call.estimate[account.index] if first_request else 0)
        for account, held in call.holds
        if isinstance(account, Lease)
    ]
    ids = (call.run_id, call.trace_id, call.span_id, call.parent_span_id, call.started_ns)
    return marshal.dumps(
        (call.operation, dict(call.labels), ids, sent_ns, call.estimate, [*call.leases], holds),
        _MARSHAL_VERSION,
    )


def write_off(hold: bytes) -> tuple[bytes, list[tuple[int, int, int]]]:
    """The span of a call whose end will never be known, and (lease number, held, estimate)s.

    The span is the same whoever makes it, so the ledger takes it once.
    """
    operation, labels, ids, sent_ns, estimate, leases, holds = marshal.loads(hold)
    nano_usd, _, input_tokens, output_tokens, requests = estimate
    call = Call(
        operation,
        labels,
        *ids,
        ended_ns=sent_ns,
        outcome="error",
        error_type="ProcessEnded",
        requests=max(requests, 1),
        usage=Usage(input_tokens, output_tokens),
        cost_nano_usd=nano_usd or None,
        cost_source="estimated" if nano_usd else "unpriced",
        leases=leases,
    )  # type: ignore[misc]
    return encode_span(call), holds


@lru_cache(1024)
def _steady_attributes(*values: str | None) -> bytes:
    pairs = [*zip(_STEADY, values, strict=False), (names.LEASES, values[len(_STEADY) :])]
    return _with_attributes(Span(), (pair for pair in pairs if pair[1]))


def _with_attributes(span: Span, attributes: Iterable[tuple[str, Any]]) -> bytes:
    add = span.attributes.add
    for key, content in attributes:
        value = add(key=key).value
        if isinstance(content, int):
            value.int_value = content
        elif isinstance(content, str):
            value.string_value = content if content.isascii() else _valid(content)
        elif isinstance(content, float):
            value.double_value = content
        else:
            for text in content:
                value.array_value.values.add(string_value=_valid(text))
    return span.SerializeToString()


def _valid(text: str) -> str:
    """Protobuf takes no lone surrogate."""
    return text.encode(errors="replace").decode()


def _field(key: bytes, content: bytes) -> bytes:
    return key + _varint(len(content)) + content


@lru_cache(2048)
def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
