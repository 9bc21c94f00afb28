"""Spans, made with the program's own tracer provider, and only once it has one."""

from __future__ import annotations

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, TracerProvider

from spendfuse.errors import BudgetExceeded
from spendfuse.guard.calls import Call
from spendfuse.telemetry.attributes import Attributes, call_attributes, fixed_attributes, span_name
from spendfuse.wire import attributes as names


class Spans:
    def __init__(self, provider: TracerProvider | None = None) -> None:
        self._tracer = provider.get_tracer("spendfuse") if provider else None
        self._unasked = True

    @property
    def is_on(self) -> bool:
        return self._tracer is not None

    def tracer(self) -> Tracer | None:
        # The API's own getter searches the environment each time, so peek at its global first.
        if self._tracer is None and (self._unasked or getattr(trace, "_TRACER_PROVIDER", True)):
            provider, self._unasked = trace.get_tracer_provider(), False
            if not isinstance(provider, trace.ProxyTracerProvider):
                self._tracer = provider.get_tracer("spendfuse")
        return self._tracer

    def start_step(
        self, operation: str, name: str, parent: Span | None, attributes: Attributes
    ) -> Span | None:
        """A workflow, agent or tool span."""
        tracer = self.tracer()
        if tracer is None:
            return None
        return tracer.start_span(
            f"{operation} {name}",
            None if parent is None else trace.set_span_in_context(parent),
            attributes={names.OPERATION: operation, **attributes},
        )

    def start_call(self, call: Call, parent: Span | None) -> Span | None:
        """A model span. The call takes its ids, so the collector knows a second copy of it."""
        tracer = self.tracer()
        if tracer is None:
            return None
        parent = parent or trace.get_current_span()
        span = tracer.start_span(
            span_name(call),
            trace.set_span_in_context(parent),
            SpanKind.CLIENT,
            fixed_attributes(call),
            start_time=call.started_ns,
        )
        ids, parent_span_id = span.get_span_context(), parent.get_span_context().span_id
        if not ids.is_valid or ids.span_id == parent_span_id:
            return None  # a tracer that is switched off
        call.trace_id, call.span_id, call.parent_span_id = ids.trace_id, ids.span_id, parent_span_id
        return span


def end_step(span: Span, error: BaseException | None) -> None:
    if error is not None:
        # The type alone: an error's message may quote a prompt.
        span.set_attribute(names.ERROR_TYPE, type(error).__qualname__)
        span.set_status(StatusCode.ERROR)
        if isinstance(error, BudgetExceeded) and error.rule:
            span.set_attribute(names.RULE, error.rule)
    span.end()


def end_call(span: Span, call: Call) -> None:
    if span.is_recording():
        span.set_attributes(call_attributes(call))
        if call.error_type:
            span.set_status(StatusCode.ERROR)
    span.end(call.ended_ns)
