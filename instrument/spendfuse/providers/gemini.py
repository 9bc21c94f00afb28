"""Reads usage from Gemini's two APIs."""

from __future__ import annotations

import re

from spendfuse.pricing.usage import Usage
from spendfuse.providers.extraction import extract
from spendfuse.providers.formats import Json, Reply, count, objects, part

# These charge once for a grounded prompt; later models charge for each query.
_CHARGES_BY_PROMPT = re.compile(r"gemini-[12]\b")


class GeminiReply(Reply):
    last_with = (b'TokenCount"', b'"modelVersion"', b'"finishReason"')
    each_with = (b'"webSearchQueries"', b'"MAX_TOKENS"')

    def __init__(self) -> None:
        super().__init__()
        self._queries: set[str] = set()
        self._finished = False

    def take(self, event: Json) -> None:
        report = part(event, "usageMetadata")
        if "promptTokenCount" in report or "totalTokenCount" in report:
            self.report = report
        # Vertex says ON_DEMAND, ON_DEMAND_FLEX or ON_DEMAND_PRIORITY.
        traffic = str(report.get("trafficType") or "").removeprefix("ON_DEMAND_")
        tier = report.get("serviceTier") or traffic
        self.note(model=event.get("modelVersion"), response_id=event.get("responseId"), tier=tier)
        for candidate in objects(event.get("candidates")):
            if reason := candidate.get("finishReason"):
                self._finished = True
                self.facts.hit_limit = self.facts.hit_limit or reason == "MAX_TOKENS"
            queries = part(candidate, "groundingMetadata").get("webSearchQueries")
            if isinstance(queries, list):
                self._queries.update(str(query) for query in queries if query)

    def is_final(self) -> bool:
        return self.closed or self._finished

    def usage(self) -> Usage | None:
        return _usage(self.report, self.facts.model, len(self._queries))


class InteractionsReply(Reply):
    last_with = (b'"total_input_tokens"', b'"model"')
    _status: object = None

    def take(self, event: Json) -> None:
        interaction = part(event, "interaction") or event
        tier = interaction.get("service_tier")
        self.note(model=interaction.get("model"), response_id=interaction.get("id"), tier=tier)
        if report := part(interaction, "usage"):
            self.report, self._status = report, interaction.get("status")
            self.facts.hit_limit = self._status == "incomplete"

    def is_final(self) -> bool:
        return self._status not in (None, "queued", "in_progress")

    def usage(self) -> Usage | None:
        """The same counts as the older API's, under other names."""
        renamed: Json = {}
        for name, total, details in (
            ("input", "promptTokenCount", "promptTokensDetails"),
            ("cached", "cachedContentTokenCount", "cacheTokensDetails"),
            ("output", "candidatesTokenCount", "candidatesTokensDetails"),
            ("tool_use", "toolUsePromptTokenCount", "toolUsePromptTokensDetails"),
        ):
            renamed[total] = count(self.report, f"total_{name}_tokens")
            renamed[details] = [
                {"modality": str(item.get("modality")), "tokenCount": count(item, "tokens")}
                for item in objects(self.report.get(f"{name}_tokens_by_modality"))
            ]
        renamed["thoughtsTokenCount"] = count(self.report, "total_thought_tokens")
        tools = objects(self.report.get("grounding_tool_count"))
        queries = sum(count(tool, "count") for tool in tools if tool.get("type") == "google_search")
        return _usage(renamed, self.facts.model, queries)


def _usage(report: Json, model: str | None, queries: int) -> Usage | None:
    searches = min(queries, 1) if _CHARGES_BY_PROMPT.search(model or "") else queries
    return extract("google", "default", report, {"web_searches": searches})
