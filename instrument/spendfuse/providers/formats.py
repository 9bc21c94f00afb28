"""Reads usage from each format of reply: genai-prices' extractors, and what they leave out."""

from __future__ import annotations

import json
import re
from typing import Any, ClassVar

from spendfuse.pricing.usage import Reading, Usage, add_up
from spendfuse.providers.bills import billed_nano_usd
from spendfuse.providers.extraction import extract

Json = dict[str, Any]


class Reply:
    """Gathers facts from a reply, or from a stream's events. This one's format is not known."""

    # A stream's events are parsed only if they hold one of these: the last such, or each.
    last_with: ClassVar[tuple[bytes, ...]] = ()
    each_with: ClassVar[tuple[bytes, ...]] = ()

    def __init__(self) -> None:
        self.facts = Reading()
        self.report: Json = {}  # the provider's own usage object
        self.closed = False  # the body has been seen to its end

    def take_body(self, body: bytes) -> None:
        """Note a whole reply."""
        parsed = parse(body)
        self.closed = parsed is not None
        for event in parsed if isinstance(parsed, list) else (parsed,):
            if isinstance(event, dict):
                self.take(event)

    def take(self, event: Json) -> None:
        """Note one event of a stream."""

    def usage(self) -> Usage | None:
        return None

    def is_final(self) -> bool:
        return self.closed

    def reading(self) -> Reading:
        facts = self.facts
        usage = self.usage() if self.report else None
        facts.usage = usage if usage and self.believes(usage) else None
        facts.billed_nano_usd = billed_nano_usd(self.report)
        facts.complete = facts.usage is not None and self.is_final()
        return facts

    def believes(self, usage: Usage) -> bool:
        return usage.makes_sense()

    def note(self, *, model: object, response_id: object = None, tier: object = None) -> None:
        facts = self.facts
        if model and isinstance(model, str):
            facts.model = model
        if response_id and isinstance(response_id, str):
            facts.response_id = response_id
        if tier and isinstance(tier, str):
            facts.tier = tier.lower()


class ChatReply(Reply):
    """OpenAI's chat and text completions, and all who copy them."""

    last_with = (b'prompt_tokens"', b'"model"', b'"service_tier"')
    each_with = (b'"length"',)
    # Mistral's, DeepSeek's, Moonshot's and Databricks' own spellings.
    _CACHE_READS = frozenset(
        {"num_cached_tokens", "prompt_cache_hit_tokens", "cached_tokens", "cache_read_input_tokens"}
    )
    _report_is_last = False

    def take(self, event: Json) -> None:
        choices = objects(event.get("choices"))
        reasons = [choice.get("finish_reason") for choice in choices]
        if "length" in reasons:
            self.facts.hit_limit = True
        if report := part(event, "usage") or part(part(event, "x_groq"), "usage"):
            self.report = report
            # Some servers put running totals on every chunk.
            self._report_is_last = not choices or any(reasons)
        tier = event.get("service_tier") or report.get("service_tier")
        self.note(model=event.get("model"), response_id=event.get("id"), tier=tier)

    def is_final(self) -> bool:
        return self.closed or self._report_is_last

    def usage(self) -> Usage | None:
        report = self.report
        if "citation_tokens" in report or "num_search_queries" in report:
            return extract("perplexity", "default", report)
        usage = extract("openai", "chat", report)
        if usage is None:
            return None
        if not report.keys().isdisjoint(self._CACHE_READS):
            usage.cache_read_tokens = usage.cache_read_tokens or max(
                count(report, key) for key in self._CACHE_READS
            )
        uncounted = count(report, "total_tokens") - usage.input_tokens - usage.output_tokens
        if uncounted > 0:
            audio_tokens = (usage.details or {}).get("input_audio_tokens")
            if uncounted in (audio_tokens, usage.cache_read_tokens):
                usage.input_tokens += uncounted
            else:  # Gemini and Grok leave their thinking out of `completion_tokens`
                usage.output_tokens += uncounted
                usage.reasoning_tokens = max(usage.reasoning_tokens, uncounted)
        return usage


class EmbeddingsReply(Reply):
    _FIELDS = re.compile(r'"(usage|model)"\s*:\s*')
    _END_BYTES = 1024

    def take_body(self, body: bytes) -> None:
        # Megabytes of vectors lie between the fields that we want.
        ends = (body[: self._END_BYTES] + body[-self._END_BYTES :]).decode(errors="replace")
        fields: Json = {}
        for match in self._FIELDS.finditer(ends):
            try:
                fields[match[1]] = json.JSONDecoder().raw_decode(ends, match.end())[0]
            except ValueError:
                continue
        self.note(model=fields.get("model"))
        self.report = part(fields, "usage")
        self.closed = True

    def usage(self) -> Usage:
        return Usage(count(self.report, "prompt_tokens") or count(self.report, "total_tokens"))


class ResponsesReply(Reply):
    """OpenAI's Responses API."""

    last_with = (b'input_tokens"', b'"model"')
    # The last two have fees that the price list lacks, which makes the cost an estimate.
    _FEES: ClassVar = {
        "web_search_call": "web_searches",
        "file_search_call": "storage_searches",
        "code_interpreter_call": "code_executions",
        "image_generation_call": "image_generations",
    }

    def take(self, event: Json) -> None:
        response = part(event, "response") or event
        tier = response.get("service_tier")
        self.note(model=response.get("model"), response_id=response.get("id"), tier=tier)
        if report := part(response, "usage"):
            self.report, self._response = report, response
        if part(response, "incomplete_details").get("reason") == "max_output_tokens":
            self.facts.hit_limit = True

    def is_final(self) -> bool:
        return self._response.get("status") not in ("queued", "in_progress")

    def usage(self) -> Usage | None:
        fees: dict[str, int] = {}
        for item in objects(self._response.get("output")):
            fee = self._FEES.get(str(item.get("type")))
            # Opening a page that a search found, or looking within it, is free.
            if fee and part(item, "action").get("type", "search") == "search":
                fees[fee] = fees.get(fee, 0) + 1
        return extract("openai", "responses", self.report, fees)


class AnthropicReply(Reply):
    each_with: ClassVar[tuple[bytes, ...]] = (b'"message_start"', b'"message_delta"')
    _INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    _stopped = False

    def take(self, event: Json) -> None:
        message = part(event, "message") or event
        report = part(message, "usage")
        if self.report:
            self._merge(report)
        else:
            self.report = report
        self.note(model=message.get("model"), response_id=message.get("id"), tier=self._tier())
        self._stopped = self._stopped or event.get("type") in ("message", "message_delta")
        if (part(event, "delta") or message).get("stop_reason") == "max_tokens":
            self.facts.hit_limit = True

    def _merge(self, report: Json) -> None:
        """The closing event repeats some counts, raises some and leaves others out."""
        # Gateways put zeros where they have nothing to say.
        says_input = any(map(report.get, self._INPUTS))
        for key, value in report.items():
            if value or (value is not None and (says_input or self.report.get(key) is None)):
                self.report[key] = value

    def _tier(self) -> object:
        if self.report.get("speed") == "fast":
            return "fast"
        if self.report.get("inference_geo") == "us":
            return "us_only"  # it has a surcharge
        return self.report.get("service_tier")

    def is_final(self) -> bool:
        return self._stopped

    def usage(self) -> Usage | None:
        usage = extract("anthropic", "default", self.report)
        if usage is None or not (steps := objects(self.report.get("iterations"))):
            return usage
        fallback = next((step for step in steps if step.get("type") == "fallback_message"), {})
        self.note(model=fallback.get("model"))  # a stream has opened under the first model's name
        passes = [
            (str(step.get("model") or "") or None, step_usage)
            for step in steps
            if _is_billed_apart(step, fallback)
            and (step_usage := extract("anthropic", "default", step))
        ]
        if not passes:
            return usage
        self.facts.passes = [(None, usage), *passes]
        return add_up(step_usage for _, step_usage in self.facts.passes)


def _is_billed_apart(step: Json, fallback: Json) -> bool:
    """Whether a pass of Claude's is billed but left out of the totals."""
    if step.get("type") in ("compaction", "advisor_message"):
        return True
    # A model that declined is paid once it has written anything; the totals are the fallback's.
    declined = fallback and step.get("model") not in (None, fallback.get("model"))
    return bool(declined and step.get("output_tokens"))


# A server may send anything, so these give nothing where the expected type isn't there.


def parse(text: bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def part(parent: Json, key: str) -> Json:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def count(parent: Json, key: str) -> int:
    value = parent.get(key)
    return value if isinstance(value, int) else 0
