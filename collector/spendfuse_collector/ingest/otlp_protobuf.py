"""Reads OTLP's protobuf encoding, one layer at a time.

The stock classes parse a request whole, so one string that is not UTF-8 would fail all its
spans. These have the same fields, but leave text and repeated messages as bytes. That also lets
an attribute that recurs be decoded once.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2

from spendfuse_collector.ingest.limits import (
    MAX_ATTRIBUTES,
    MAX_LIST_ITEMS,
    MAX_SPANS,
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


def _shallow_classes(*names: str) -> list[Any]:
    pool = descriptor_pool.DescriptorPool()
    for module in (common_pb2, resource_pb2, trace_pb2):
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for field in (field for message in file.message_type for field in message.field):
            is_list = field.label == field.LABEL_REPEATED and field.type == field.TYPE_MESSAGE
            if is_list or field.type == field.TYPE_STRING or field.name in ("resource", "scope"):
                field.type = FieldDescriptorProto.TYPE_BYTES
                field.ClearField("type_name")
        pool.Add(file)
    found = (pool.FindMessageTypeByName(f"opentelemetry.proto.{name}") for name in names)
    return [message_factory.GetMessageClass(descriptor) for descriptor in found]


# By the specification, TracesData and ExportTraceServiceRequest are encoded alike.
_Request, _ResourceSpans, _Resource, _ScopeSpans, _Scope, _Span, _KeyValue, _AnyValue = (
    _shallow_classes(
        "trace.v1.TracesData",
        "trace.v1.ResourceSpans",
        "resource.v1.Resource",
        "trace.v1.ScopeSpans",
        "common.v1.InstrumentationScope",
        "trace.v1.Span",
        "common.v1.KeyValue",
        "common.v1.AnyValue",
    )
)
_ERROR = trace_pb2.Status.STATUS_CODE_ERROR
_CACHED_BYTES = 160
_HARMLESS_BYTES = 1024 * 1024


def read_batches(body: bytes) -> list[Batch]:
    try:
        return within_limit(_batches(body))
    except DecodeError:
        raise BadBody("the body is not a protobuf ExportTraceServiceRequest") from None


def _batches(body: bytes) -> Iterator[Batch]:
    for encoded in _parse(_Request, body).resource_spans:
        resource_spans = _parse(_ResourceSpans, encoded)
        resource = _attributes(_parse(_Resource, resource_spans.resource).attributes)
        for encoded in resource_spans.scope_spans or [b""]:
            scope_spans = _parse(_ScopeSpans, encoded)
            yield Batch(
                resource, _text(_parse(_Scope, scope_spans.scope).name), scope_spans.spans[:]
            )


def _parse(kind: Any, encoded: bytes) -> Any:
    if len(encoded) > _HARMLESS_BYTES and _has_too_many_fields(encoded):
        raise TooLarge(f"a request may hold {MAX_SPANS:,} spans")
    return kind.FromString(encoded)


def _has_too_many_fields(encoded: bytes) -> bool:
    """Parsed, an empty field takes twenty times its two bytes, so they are counted beforehand."""
    stream = io.BytesIO(encoded)
    for _ in range(MAX_SPANS + 16):
        if stream.tell() >= len(encoded):
            return False
        wire_type = _varint(stream) & 7
        number = _varint(stream) if wire_type in (0, 2) else 0
        stream.seek({1: 8, 2: min(number, len(encoded)), 5: 4}.get(wire_type, 0), io.SEEK_CUR)
    return True


def _varint(stream: io.BytesIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(stream.read(1))
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return number


def read_span(encoded: bytes) -> Span:
    try:
        span = _parse(_Span, encoded)
        return Span(
            span.trace_id,
            span.span_id,
            span.parent_span_id,
            span.start_time_unix_nano,
            span.end_time_unix_nano,
            span.status.code == _ERROR,
            _attributes(span.attributes),
        )
    except (DecodeError, TooLarge):
        raise BadSpan("it is not a protobuf Span, or has too many fields") from None


def _attributes(encoded: Sequence[bytes]) -> Attributes:
    # The last are kept: usage is written after the prompt, which may take an attribute a message.
    last = encoded[-MAX_ATTRIBUTES:]
    return dict([_cached(one) if len(one) < _CACHED_BYTES else _attribute(one) for one in last])


def _attribute(encoded: bytes) -> tuple[str, Any]:
    if len(encoded) > _HARMLESS_BYTES:
        return "", None
    pair = _KeyValue.FromString(encoded)
    value = pair.value
    if text := value.string_value:
        content: Any = text.decode("utf-8", "replace")
    elif value.WhichOneof("value") == "array_value":
        items = value.array_value.values[:MAX_LIST_ITEMS]
        content = tuple([_scalar(_AnyValue.FromString(item)) for item in items])
    else:
        content = _scalar(value)
    return _text(pair.key), content


_cached = lru_cache(16_384)(_attribute)


def _scalar(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "string_value":
        return value.string_value.decode("utf-8", "replace")
    return getattr(value, kind) if kind in ("int_value", "double_value", "bool_value") else None


def _text(name: bytes) -> str:
    return name[:MAX_TEXT_CHARS].decode("utf-8", "replace")
