"""Reads the usage that LangChain itself reports, for clients whose raw reply we can't see."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from spendfuse.pricing.usage import Reading, Usage, add_up
from spendfuse.providers.bills import billed_nano_usd

# LangChain files counts under the tier's name: `flex_cache_read`, and `flex` for the rest.
_TIERS = ("flex", "priority")
_STOP_KEYS = frozenset({"finish_reason", "stop_reason", "stopReason", "done_reason"})
_LIMIT_REASONS = ("length", "max_tokens", "MAX_TOKENS")
_MEDIA = ("audio", "image", "video")


def read_result(result: Any) -> Reading:
    """`result` is a `ChatResult` or an `LLMResult`."""
    reading = Reading()
    usages = []
    generations = result.generations
    by_prompt = generations if generations and isinstance(generations[0], list) else (generations,)
    for candidates in by_prompt:
        # Each candidate for a prompt carries the usage of them all.
        usage = None
        for candidate in candidates:
            usage = _take(reading, candidate) or usage
        if usage:
            usages.append(usage)
    if output := result.llm_output:
        _note(reading, output)
        if not usages and (report := output.get("token_usage") or output.get("usage")):
            usages.append(_usage(reading, report))
    return _finish(reading, usages[0] if len(usages) == 1 else add_up(usages))


def read_chunks(chunks: Sequence[Any]) -> Reading:
    """`chunks` are a stream's generation chunks that had usage or a finish reason, and its last."""
    reading = Reading()
    distinct = {id(chunk): chunk for chunk in chunks}.values()
    usages = [usage for chunk in distinct if (usage := _take(reading, chunk))]
    total = add_up(usages)
    inputs = [usage.input_tokens for usage in usages if usage.input_tokens]
    # Chunks should add up, but the same prompt again and again means running totals.
    if len(inputs) > 1 and len(set(inputs)) == 1:
        total = max(reversed(usages), key=lambda usage: usage.output_tokens)
        total.input_tokens = inputs[0]
    elif (
        len(usages) < 2 or total.cache_read_tokens + total.cache_write_tokens <= total.input_tokens
    ):
        return _finish(reading, total)
    # Anthropic repeats its cache counts in the closing event.
    total.cache_read_tokens = max(usage.cache_read_tokens for usage in usages)
    total.cache_write_tokens = max(usage.cache_write_tokens for usage in usages)
    return _finish(reading, total)


def _finish(reading: Reading, usage: Usage) -> Reading:
    if usage.makes_sense():
        reading.usage, reading.complete = usage, True
    return reading


def _take(reading: Reading, generation: Any) -> Usage | None:
    message = getattr(generation, "message", None)
    report = getattr(message, "usage_metadata", None)
    if message is not None and message.response_metadata:
        _note(reading, message.response_metadata)
    if info := generation.generation_info:
        _note(reading, info)
        report = report or info.get("usage_metadata")
    return _usage(reading, report) if report else None


def _note(reading: Reading, facts: Mapping[str, Any]) -> None:
    if isinstance(model := facts.get("model_name") or facts.get("model"), str):
        reading.model = model
    if isinstance(response_id := facts.get("id"), str):
        reading.response_id = response_id
    if isinstance(tier := facts.get("service_tier"), str):
        reading.tier = tier.lower()
    for key in _STOP_KEYS.intersection(facts):
        if facts[key] in _LIMIT_REASONS:
            reading.hit_limit = True
    report = facts.get("token_usage") or facts
    if isinstance(report, dict) and "cost" in report:
        reading.billed_nano_usd = billed_nano_usd(report)


def _usage(reading: Reading, report: object) -> Usage:
    if not isinstance(report, dict):
        return Usage()
    usage = Usage(
        _count(report, "input_tokens") or _count(report, "prompt_tokens"),
        _count(report, "output_tokens") or _count(report, "completion_tokens"),
    )
    inputs = report.get("input_token_details") or {}
    outputs = report.get("output_token_details") or {}
    if not (inputs or outputs):
        return usage
    prefix = ""
    for tier in _TIERS:
        if tier in inputs:
            reading.tier, prefix = tier, f"{tier}_"
    usage.cache_read_tokens = _count(inputs, f"{prefix}cache_read")
    usage.reasoning_tokens = _count(outputs, f"{prefix}reasoning")
    hour_long = _count(inputs, "ephemeral_1h_input_tokens")
    usage.cache_write_tokens = max(
        _count(inputs, f"{prefix}cache_creation"),
        _count(inputs, "ephemeral_5m_input_tokens") + hour_long,
    )
    details = {"cache_write_1h_tokens": hour_long} if hour_long else {}
    for direction, counts in (("input", inputs), ("output", outputs)):
        for medium in _MEDIA:
            if medium in counts and (tokens := _count(counts, medium)):
                details[f"{direction}_{medium}_tokens"] = tokens
    usage.details = details or None
    return usage


def _count(counts: Mapping[str, Any], key: str) -> int:
    value = counts.get(key)
    return value if isinstance(value, int) else 0
