"""Where each kind of sender writes a model call's facts."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from spendfuse.wire import attributes as names


@dataclass(frozen=True)
class Dialect:
    name: str
    # The attribute that says what a span is. A span that has it is in this dialect.
    kind_key: str
    # Its values that mean a model call, and that call's operation. Other spans cost nothing,
    # though some repeat their children's usage. None: any value.
    operations: Mapping[str, str] | None = field(default=None, hash=False)


_GEN_AI_OPERATIONS = {
    "chat": "chat",
    "generate_content": "chat",
    "text_completion": "text_completion",
    "embeddings": "embeddings",
}

OURS = Dialect("Spendfuse", names.OUTCOME)
# In order: the first whose attribute a span has is its dialect.
DIALECTS = (
    OURS,
    Dialect(
        "Vercel AI SDK",
        "ai.operationId",
        {
            "ai.generatetext.dogenerate": "chat",
            "ai.streamtext.dostream": "chat",
            "ai.generateobject.dogenerate": "chat",
            "ai.streamobject.dostream": "chat",
            "ai.embed.doembed": "embeddings",
            "ai.embedmany.doembed": "embeddings",
        },
    ),
    Dialect("OpenInference", "openinference.span.kind", {"llm": "chat", "embedding": "embeddings"}),
    Dialect(
        "Langfuse", "langfuse.observation.type", {"generation": "chat", "embedding": "embeddings"}
    ),
    Dialect("GenAI conventions, OpenLIT", names.OPERATION, _GEN_AI_OPERATIONS),
    Dialect(
        "OpenLLMetry",
        "llm.request.type",
        {"chat": "chat", "completion": "text_completion", "embedding": "embeddings"},
    ),
    Dialect("OpenLLMetry workflows", "traceloop.span.kind", {}),
    # A span that doesn't say what it is, but has token counts.
    Dialect("Counts alone", names.INPUT_TOKENS),
    Dialect("Counts alone, older", "gen_ai.usage.prompt_tokens"),
    Dialect("Counts alone, OpenInference", "llm.token_count.prompt"),
    Dialect("Counts alone, Langfuse", "langfuse.observation.usage_details"),
)

# For each fact, the attributes that may hold it; the first that a span has is read. Senders mix
# dialects on one span, so the lists are shared.
FACTS: dict[str, tuple[str, ...]] = {
    "request_model": (
        names.REQUEST_MODEL,
        "ai.model.id",
        "llm.request.model_name",
        "llm.model_name",
        "embedding.model_name",
        "langfuse.observation.model.name",
    ),
    "response_model": (names.RESPONSE_MODEL, "ai.response.model", "llm.response.model_name"),
    "provider": (
        names.PROVIDER,
        "gen_ai.system",
        "ai.model.provider",
        "llm.provider",
        "llm.system",
    ),
    "server": ("server.address",),
    "output_limit": (names.REQUEST_MAX_TOKENS, "ai.settings.maxOutputTokens"),
    "response_id": (names.RESPONSE_ID, "ai.response.id"),
    "tier": (
        "openai.response.service_tier",
        "gen_ai.openai.response.service_tier",
        "gen_ai.response.service_tier",
    ),
    "input_tokens": (
        names.INPUT_TOKENS,
        "gen_ai.usage.prompt_tokens",
        "llm.token_count.prompt",
        "ai.usage.inputTokens",
        "ai.usage.promptTokens",
        "ai.usage.tokens",
    ),
    "output_tokens": (
        names.OUTPUT_TOKENS,
        "gen_ai.usage.completion_tokens",
        "llm.token_count.completion",
        "ai.usage.outputTokens",
        "ai.usage.completionTokens",
    ),
    "cache_read_tokens": (
        names.CACHE_READ_TOKENS,
        "gen_ai.usage.cache_read_input_tokens",
        "gen_ai.usage.input_tokens.cached",
        "llm.token_count.prompt_details.cache_read",
        "ai.usage.inputTokenDetails.cacheReadTokens",
        "ai.usage.cachedInputTokens",
    ),
    "cache_write_tokens": (
        names.CACHE_WRITE_TOKENS,
        "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.cache_creation_input_tokens",
        "llm.token_count.prompt_details.cache_write",
        "ai.usage.inputTokenDetails.cacheWriteTokens",
    ),
    "reasoning_tokens": (
        names.REASONING_TOKENS,
        "gen_ai.usage.reasoning_tokens",
        "llm.token_count.completion_details.reasoning",
        "ai.usage.outputTokenDetails.reasoningTokens",
        "ai.usage.reasoningTokens",
    ),
    "cost_usd": (names.COST_USD, "gen_ai.usage.cost.amount", "llm.cost.total"),
    "error_type": (names.ERROR_TYPE,),
    # JSON objects of separate amounts.
    "usage_parts": ("langfuse.observation.usage_details",),
    "cost_parts": ("langfuse.observation.cost_details",),
}

# Langfuse's usage is in parts that don't overlap. A part counts toward each total for which its
# name has one of these words.
USAGE_PART_WORDS = {
    "input_tokens": ("input", "prompt"),
    "output_tokens": ("output", "completion"),
    "cache_read_tokens": ("cache_read", "cached"),
    "cache_write_tokens": ("cache_creation", "cache_write"),
    "reasoning_tokens": ("reasoning",),
}

# By a word in the name of the sender's SDK or scope: the providers for which its count of input
# leaves out cached tokens.
INPUT_WITHOUT_CACHE = {"openlit": ("anthropic",)}

# Scopes that trace a provider's client library: the library itself, or an instrumentor of it.
SDK_SCOPE = re.compile(
    r"(?!.*(langchain|llama_?index|agents))"
    r".*(anthropic|openai|google|vertex|bedrock|botocore|mistral|cohere|groq|together|ollama)"
)

# Where a metadata key may be: under a prefix, or in an attribute that holds a JSON object.
METADATA_PREFIXES = (
    "traceloop.association.properties.",
    "ai.telemetry.metadata.",
    "langfuse.observation.metadata.",
    "langfuse.trace.metadata.",
    "metadata.",
    "",
)
METADATA_OBJECTS = ("metadata", "langfuse.observation.metadata", "langfuse.trace.metadata")

# Read after the metadata keys that the rules name.
LABEL_ATTRIBUTES: dict[str, tuple[str, ...]] = {
    "tenant": ("tenant.id",),
    "user": ("user.id", "langfuse.user.id", "gen_ai.request.user", "enduser.id"),
    "session": (names.CONVERSATION_ID, "session.id", "langfuse.session.id", "gen_ai.session.id"),
}
LABEL_METADATA_KEYS: dict[str, tuple[str, ...]] = {
    "user": ("userId",),
    "session": ("sessionId",),
    "stage": ("langgraph_node",),
    "node": ("langgraph_node",),
}
