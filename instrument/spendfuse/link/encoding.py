"""Turns calls into OTLP. Protobuf messages concatenate, so each part is encoded only once."""

from __future__ import annotations

import marshal
from collections.abc import Iterable, Mapping, Sequence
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
_FAILED = Span(status=Status(code=Status.STATUS_CODE_ERROR)).SerializeToString()
# A protobuf message frees the texts that it has held only when it is itself freed.
_USES_OF_A_FORM = 500


def encode_span(call: Call) -> bytes:
    """An ended call, ready to be joined with others by `encode_request`."""
    fixed: bytes | None = call.memo.get("otlp")
    if fixed is None:
        span = Span(name=_valid(span_name(call)), kind=Span.SPAN_KIND_CLIENT)
        fixed = call.memo["otlp"] = _with_attributes(span, fixed_attributes(call).items())
    attributes = call_attributes(call)

    if attributes.pop(names.LEASES, None):
        fixed += _lease_attribute(*call.leases)
    if (crossed := attributes.pop(names.CROSSED, None)) is not None:
        fixed += _with_attributes(Span(), [(names.CROSSED, crossed)])
    if call.error_type:
        fixed += _FAILED
    # Taken out while in use, since threads share them.
    keys = tuple(attributes)
    form = _forms.pop(keys, None) or _Form(attributes)
    encoded = form.fill(call, attributes.values())
    if form.uses < _USES_OF_A_FORM:
        _forms[keys] = form
    return _field(_SPANS, encoded + fixed)


class _Form:
    """A span with its attributes in place: setting their values is quicker than adding them."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        self.uses = 0
        self._span = Span()
        self._blanks = [
            (self._span.attributes.add(key=key).value, _value_field(content))
            for key, content in attributes.items()
        ]

    def fill(self, call: Call, contents: Iterable[Any]) -> bytes:
        self.uses += 1
        span = self._span
        span.trace_id = call.trace_id.to_bytes(16)
        span.span_id = call.span_id.to_bytes(8)
        span.parent_span_id = call.parent_span_id.to_bytes(8) if call.parent_span_id else b""
        span.start_time_unix_nano = call.started_ns
        span.end_time_unix_nano = call.ended_ns
        for (value, field), content in zip(self._blanks, contents, strict=True):
            try:
                setattr(value, field, content)
            except (TypeError, ValueError):
                value.string_value = _valid(str(content))
        return span.SerializeToString()


_forms: dict[tuple[str, ...], _Form] = {}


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
def _lease_attribute(*leases: str) -> bytes:
    return _with_attributes(Span(), [(names.LEASES, leases)])


def _with_attributes(span: Span, attributes: Iterable[tuple[str, Any]]) -> bytes:
    """For texts, and lists of them."""
    for key, content in attributes:
        value = span.attributes.add(key=key).value
        if isinstance(content, str):
            value.string_value = _valid(content)
        else:
            for text in content:
                value.array_value.values.add(string_value=_valid(text))
    return span.SerializeToString()


def _value_field(content: object) -> str:
    if isinstance(content, str):
        return "string_value"
    return "double_value" if isinstance(content, float) else "int_value"


def _valid(text: str) -> str:
    """Protobuf takes no lone surrogate."""
    return text.encode(errors="replace").decode()


def _field(key: bytes, content: bytes) -> bytes:
    return key + _varint(len(content)) + content


@lru_cache(2048)
def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
