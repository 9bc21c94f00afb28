"""Reads usage from Bedrock's two APIs."""

from __future__ import annotations

from collections.abc import Mapping

from spendfuse.pricing.usage import Usage
from spendfuse.providers.extraction import extract
from spendfuse.providers.formats import AnthropicReply, Json, Reply, count, objects, part

# Each count of the Converse API, as InvokeModel names it in a header and in a stream's last chunk.
_INVOKE_COUNTS = {
    "inputTokens": ("input-token-count", "inputTokenCount"),
    "outputTokens": ("output-token-count", "outputTokenCount"),
    "cacheReadInputTokens": ("cache-read-input-token-count", "cacheReadInputTokenCount"),
    "cacheWriteInputTokens": ("cache-write-input-token-count", "cacheWriteInputTokenCount"),
}
_METRICS = "amazon-bedrock-invocationMetrics"
_STOP_KEYS = ("stop_reason", "stopReason", "finish_reason", "completionReason")


class ConverseReply(Reply):
    def take(self, event: Json) -> None:
        metadata = part(event, "metadata") or event
        self.report = part(metadata, "usage") or self.report
        tier = part(metadata, "serviceTier").get("type")
        if part(metadata, "performanceConfig").get("latency") == "optimized":
            tier = "latency_optimized"
        router = part(part(metadata, "trace"), "promptRouter")
        self.note(model=router.get("invokedModelId"), tier=tier)
        if (part(event, "messageStop") or event).get("stopReason") == "max_tokens":
            self.facts.hit_limit = True

    def is_final(self) -> bool:
        return True

    def believes(self, usage: Usage) -> bool:
        # A prompt that a guardrail stops reaches no model, and truly uses no tokens.
        return usage == Usage() or usage.makes_sense()

    def usage(self) -> Usage | None:
        return extract("aws", "default", self.report)


class InvokeReply(AnthropicReply):
    """Each maker has its own body. Bedrock adds counts to all, but Claude's own say more."""

    last_with = (_METRICS.encode(),)
    each_with = (*AnthropicReply.each_with, b'"max_tokens"', b'"length"', b'"LENGTH"')

    def __init__(self) -> None:
        super().__init__()
        self._counts: Json = {}

    def take_headers(self, headers: Mapping[str, str]) -> None:
        for key, (header, _) in _INVOKE_COUNTS.items():
            if (value := headers.get(f"x-amzn-bedrock-{header}", "")).isdecimal():
                self._counts[key] = int(value)
        self.report |= self._counts

    def take(self, event: Json) -> None:
        if str(event.get("type")).startswith("message"):
            super().take(event)
        if metrics := part(event, _METRICS):
            self._counts = {key: count(metrics, name) for key, (_, name) in _INVOKE_COUNTS.items()}
            self.report |= self._counts
        lists = (
            objects(event.get(key)) for key in ("choices", "outputs", "results", "generations")
        )
        for holder in (event, part(event, "messageStop"), *(i for items in lists for i in items)):
            if any(str(holder.get(key)).lower() in ("length", "max_tokens") for key in _STOP_KEYS):
                self.facts.hit_limit = True

    def is_final(self) -> bool:
        return bool(self._counts) or super().is_final()

    def usage(self) -> Usage | None:
        counts = {"outputTokens": 0} | self._counts
        return super().usage() or extract("aws", "default", counts)
