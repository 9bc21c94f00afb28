"""Metrics of tokens, cost, duration and refusals, once the program has a meter provider."""

from __future__ import annotations

import sys

from opentelemetry import metrics
from opentelemetry.metrics import MeterProvider

from spendfuse.guard.calls import Call
from spendfuse.rules.measures import NANO_PER_USD
from spendfuse.telemetry.attributes import Attributes, fixed_attributes
from spendfuse.wire import attributes as names

# No tenant, user, session or run: each value would be a time series of its own.
_DIMENSIONS = (names.OPERATION, names.PROVIDER, names.REQUEST_MODEL)
_metrics_api = sys.modules[metrics.get_meter_provider.__module__]
_TOKEN_BUCKETS = [4.0**power for power in range(14)]
_SECOND_BUCKETS = [0.01 * 2**power for power in range(14)]


class Metrics:
    def __init__(self, provider: MeterProvider | None = None) -> None:
        self._instruments = _Instruments(provider) if provider else None
        self._unasked = True

    def record(self, call: Call) -> None:
        if self._instruments is None:
            # The API's own getter searches the environment each time, so peek at its global first.
            if not (self._unasked or getattr(_metrics_api, "_METER_PROVIDER", True)):
                return
            provider, self._unasked = metrics.get_meter_provider(), False
            if "Proxy" in type(provider).__name__:  # the placeholder's class is not public
                return
            self._instruments = _Instruments(provider)
        self._instruments.record(call)


class _Instruments:
    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter("spendfuse")
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "Number of input and output tokens used.",
            explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS,
        )
        self._duration = meter.create_histogram(
            "gen_ai.client.operation.duration",
            "s",
            "GenAI operation duration.",
            explicit_bucket_boundaries_advisory=_SECOND_BUCKETS,
        )
        self._cost = meter.create_counter("spendfuse.cost", "{USD}", "What model calls cost.")
        self._refusals = meter.create_counter(
            "spendfuse.refusals", "{call}", "Calls that a rule or a kill refused or cut."
        )

    def record(self, call: Call) -> None:
        fixed = fixed_attributes(call)
        about: Attributes = {name: fixed[name] for name in _DIMENSIONS if name in fixed}
        if call.cause:
            why = {
                names.CAUSE: call.cause,
                names.OUTCOME: call.outcome,
                names.RULE: call.rule or "",
            }
            self._refusals.add(1, {**about, **why})
        if not call.requests:
            return
        failure = {names.ERROR_TYPE: call.error_type} if call.error_type else {}
        self._duration.record((call.ended_ns - call.started_ns) / 1e9, {**about, **failure})
        if (usage := call.usage) is not None:
            self._tokens.record(usage.input_tokens, {**about, "gen_ai.token.type": "input"})
            if call.operation != "embeddings":
                self._tokens.record(usage.output_tokens, {**about, "gen_ai.token.type": "output"})
        if call.cost_nano_usd is not None:
            source = {names.COST_SOURCE: call.cost_source}
            self._cost.add(call.cost_nano_usd / NANO_PER_USD, {**about, **source})
