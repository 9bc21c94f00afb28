"""A call's span attributes, the same for the user's tracer and for the collector."""

from __future__ import annotations

from collections.abc import Sequence

from spendfuse.guard.calls import Call
from spendfuse.rules.measures import NANO_PER_USD
from spendfuse.wire import attributes as names

Attributes = dict[str, str | int | float | Sequence[str]]

# The conventions' names for providers, where the price list's differ.
_PROVIDER_NAMES = {
    "aws": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google": "gcp.gen_ai",
    "mistral": "mistral_ai",
    "moonshotai": "moonshot_ai",
    "x-ai": "x_ai",
}


def span_name(call: Call) -> str:
    model = call.labels.get("model")
    return f"{call.operation} {model}" if model else call.operation


def fixed_attributes(call: Call) -> Attributes:
    """Those that depend on the operation and labels alone. Shared between calls: don't change."""
    fixed: Attributes | None = call.memo.get("attributes")
    if fixed is None:
        labels = call.labels
        fixed = {names.OPERATION: call.operation}
        if provider := labels.get("provider"):
            fixed[names.PROVIDER] = _PROVIDER_NAMES.get(provider, provider)
        if model := labels.get("model"):
            fixed[names.REQUEST_MODEL] = model
        if session := labels.get("session"):
            fixed[names.CONVERSATION_ID] = session
        for label, value in labels.items():
            fixed[names.LABEL_PREFIX + label] = value
        call.memo["attributes"] = fixed
    return fixed


def call_attributes(call: Call) -> Attributes:
    """Those that an ended call adds."""
    attributes: Attributes = {
        names.RUN_ID: call.run_id,
        names.OUTCOME: call.outcome,
        names.COST_SOURCE: call.cost_source,
    }
    if call.cost_nano_usd is not None:
        attributes[names.COST_NANO_USD] = call.cost_nano_usd
        attributes[names.COST_USD] = call.cost_nano_usd / NANO_PER_USD
    if (usage := call.usage) is not None:
        attributes[names.INPUT_TOKENS] = usage.input_tokens
        attributes[names.OUTPUT_TOKENS] = usage.output_tokens
        if usage.cache_read_tokens:
            attributes[names.CACHE_READ_TOKENS] = usage.cache_read_tokens
        if usage.cache_write_tokens:
            attributes[names.CACHE_WRITE_TOKENS] = usage.cache_write_tokens
        if usage.reasoning_tokens:
            attributes[names.REASONING_TOKENS] = usage.reasoning_tokens
    if call.requests != 1:
        attributes[names.REQUESTS] = call.requests
    if call.output_limit:
        attributes[names.REQUEST_MAX_TOKENS] = call.output_limit
    if call.response_model:
        attributes[names.RESPONSE_MODEL] = call.response_model
    if call.response_id:
        attributes[names.RESPONSE_ID] = call.response_id
    if call.leases:
        attributes[names.LEASES] = call.leases
    if call.shape:
        attributes[names.SHAPE] = call.shape
    if call.outcome != "ok" or call.rule or call.crossed:
        unusual = {
            names.ERROR_TYPE: call.error_type,
            names.RULE: call.rule,
            names.ACTION: call.action,
            names.CAUSE: call.cause,
            names.CROSSED: call.crossed,
        }
        attributes.update({name: value for name, value in unusual.items() if value})
    return attributes
