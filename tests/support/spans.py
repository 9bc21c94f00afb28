"""Builds OTLP spans, as Spendfuse's instrumentor and other senders write them."""

import base64
import secrets
import time
from decimal import Decimal

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span


def fill(value, content):
    if isinstance(content, list | tuple):
        value.array_value.SetInParent()
        for item in content:
            fill(value.array_value.values.add(), item)
    else:
        fields = {bool: "bool", int: "int", float: "double", str: "string", bytes: "bytes"}
        setattr(value, f"{fields[type(content)]}_value", content)


def span(attributes, *, at=None, name="span", parent=None, trace_id=None, span_id=None):
    """A span of one second that ended `at` (epoch seconds; now). None drops an attribute."""
    ended_ns = time.time_ns() if at is None else round(at * 1e6) * 1000
    made = Span(
        name=name,
        trace_id=trace_id or (parent.trace_id if parent else secrets.token_bytes(16)),
        span_id=span_id or secrets.token_bytes(8),
        parent_span_id=parent.span_id if parent else b"",
        start_time_unix_nano=max(ended_ns - 10**9, 0),
        end_time_unix_nano=ended_ns,
    )
    for key, content in attributes.items():
        if content is not None:
            fill(made.attributes.add(key=key).value, content)
    return made


def foreign_span(
    *,
    model="gpt-4o",
    provider="openai",
    input_tokens=2000,
    output_tokens=1000,
    response_id=None,
    attributes=None,
    at=None,
    parent=None,
    trace_id=None,
    span_id=None,
    **labels,
):
    """Another instrumentor's model span, with no cost. By default it is priced at $0.015."""
    standard = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
        "gen_ai.response.id": response_id,
        "gen_ai.usage.input_tokens": input_tokens,
        "gen_ai.usage.output_tokens": output_tokens,
        **{f"spendfuse.label.{name}": value for name, value in labels.items()},
        **(attributes or {}),
    }
    ids = {"parent": parent, "trace_id": trace_id, "span_id": span_id}
    return span(standard, at=at, name=f"chat {model}", **ids)


def our_span(usd="0.015", *, outcome="ok", source="list", run=None, attributes=None, **rest):
    """A span of Spendfuse's own. Takes what `foreign_span` takes; `usd=None` is unpriced."""
    if outcome == "refused":
        usd, rest = 0, {"input_tokens": None, "output_tokens": None, **rest}
    ours = {
        "spendfuse.outcome": outcome,
        "spendfuse.run.id": run or secrets.token_hex(16),
        "spendfuse.cost.nano_usd": None if usd is None else int(Decimal(str(usd)) * 10**9),
        "spendfuse.cost.source": "unpriced" if usd is None else source,
        "spendfuse.requests": 0 if outcome == "refused" else None,
    }
    return foreign_span(attributes=ours | (attributes or {}), **rest)


def export_request(spans, service="app", resource=None, scope=""):
    request = ExportTraceServiceRequest()
    resource_spans = request.resource_spans.add()
    for key, content in {"service.name": service, **(resource or {})}.items():
        fill(resource_spans.resource.attributes.add(key=key).value, content)
    resource_spans.scope_spans.add(scope={"name": scope}).spans.extend(spans)
    return request


def as_json(request):
    """The request in OTLP's JSON, whose ids are hex where protobuf's are base64."""
    body = MessageToDict(request, use_integers_for_enums=True)
    for resource_spans in body.get("resourceSpans", ()):
        for scope_spans in resource_spans["scopeSpans"]:
            for one in scope_spans.get("spans", ()):
                for name in one.keys() & {"traceId", "spanId", "parentSpanId"}:
                    one[name] = base64.b64decode(one[name]).hex()
    return body
