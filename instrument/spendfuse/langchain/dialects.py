"""How each of LangChain's clients names its provider, its URL and its output limit."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from spendfuse.pricing.catalog import LOCAL, is_local

# Where a client looks for an option. Any other place is an option that holds more options.
CALL, MODEL_KWARGS, FIELD = "call", "model_kwargs", "field"

Spellings = tuple[tuple[str, tuple[str, ...]], ...]


@dataclass(frozen=True, slots=True)
class Dialect:
    provider: str
    url_fields: tuple[str, ...] = ("base_url",)
    # Places and keys of the output limit. The client sends the first that is present.
    limits: Spellings = ()
    # Where a limit goes when there is none yet.
    new_limit: tuple[str, str] | None = None


def _usual(provider: str, url_field: str, *keys: str) -> Dialect:
    """Call arguments beat `model_kwargs`, which beat fields."""
    limits = ((CALL, keys), (MODEL_KWARGS, keys), (FIELD, keys))
    return Dialect(provider, (url_field,), limits, (FIELD, keys[-1]))


_CHAT_KEYS = ("max_tokens", "max_completion_tokens")
_EXTRA_BODY = ("extra_body", (*_CHAT_KEYS, "max_output_tokens"))
_OPENAI = Dialect(
    "openai",
    ("openai_api_base",),
    (
        _EXTRA_BODY,
        (CALL, _CHAT_KEYS),
        (MODEL_KWARGS, _CHAT_KEYS),
        (FIELD, ("max_tokens",)),
        # For the Responses API, any of the spellings above overwrites its own.
        (CALL, ("max_output_tokens",)),
        (MODEL_KWARGS, ("max_output_tokens",)),
    ),
    (FIELD, "max_tokens"),
)
# ChatOpenAI renames the limit to `max_completion_tokens`. Mistral rejects that, and the rest of
# these ignore it. Port 11434 is Ollama's.
_KNOWS_ONLY_MAX_TOKENS = re.compile(
    r"https?://(api\.deepseek\.com|api\.mistral\.ai|api\.z\.ai|open\.bigmodel\.cn|ollama\.com"
    r"|[^/]+:11434)(/|$)",
    re.IGNORECASE,
)
_OPENAI_WITH_MAX_TOKENS = replace(
    _OPENAI, limits=(("extra_body", ("max_tokens",)),), new_limit=("extra_body", "max_tokens")
)
_AZURE = replace(_OPENAI, provider="azure", url_fields=("azure_endpoint", "openai_api_base"))
_ANTHROPIC = _usual("anthropic", "anthropic_api_url", "max_tokens")
_ANTHROPIC = replace(_ANTHROPIC, limits=(_EXTRA_BODY, *_ANTHROPIC.limits))
_GEMINI_KEYS = ("max_output_tokens",)
_GEMINI = Dialect(
    "google",
    limits=(("generation_config", _GEMINI_KEYS), (CALL, _GEMINI_KEYS), (FIELD, _GEMINI_KEYS)),
    new_limit=(FIELD, "max_output_tokens"),
)
_CONVERSE = Dialect(
    "aws",
    ("endpoint_url",),
    (
        ("inferenceConfig", ("maxTokens", "max_tokens")),
        ("inference_config", ("maxTokens", "max_tokens")),
        (CALL, ("maxTokens", "max_tokens")),
        (FIELD, ("max_tokens",)),
    ),
    (FIELD, "max_tokens"),
)
_INVOKE_KEYS = ("max_tokens", "max_tokens_to_sample", "max_gen_len")
_INVOKE = replace(
    _CONVERSE, limits=((FIELD, ("max_tokens",)), (CALL, _INVOKE_KEYS), (MODEL_KWARGS, _INVOKE_KEYS))
)
_OLLAMA_KEYS = ("num_predict",)
_OLLAMA = Dialect(
    "ollama",
    limits=(("options", _OLLAMA_KEYS), (FIELD, _OLLAMA_KEYS)),
    new_limit=(FIELD, "num_predict"),
)

_BY_CLASS_NAME = {
    "BaseChatOpenAI": _OPENAI,
    "BaseOpenAI": _OPENAI,
    "OpenAIEmbeddings": Dialect("openai", _OPENAI.url_fields),
    "AzureChatOpenAI": _AZURE,
    "AzureOpenAI": _AZURE,
    "AzureOpenAIEmbeddings": Dialect("azure", _AZURE.url_fields),
    "ChatXAI": replace(_OPENAI, provider="x-ai", url_fields=("xai_api_base",)),
    "ChatDeepSeek": replace(_OPENAI, provider="deepseek", url_fields=("api_base",)),
    "ChatOpenAIMantle": replace(_OPENAI, provider="aws"),
    "ChatAnthropic": _ANTHROPIC,
    "AnthropicLLM": _ANTHROPIC,
    # These keep Anthropic's own URL in a field that they don't use.
    "ChatAnthropicBedrock": replace(_ANTHROPIC, provider="aws", url_fields=()),
    "ChatAnthropicMantle": replace(_ANTHROPIC, provider="aws", url_fields=()),
    "ChatGoogleGenerativeAI": _GEMINI,
    # It hands each call, with its arguments, to a chat model that was built with it.
    "GoogleGenerativeAI": replace(_GEMINI, new_limit=(CALL, "max_output_tokens")),
    "GoogleGenerativeAIEmbeddings": Dialect("google"),
    "ChatBedrockConverse": _CONVERSE,
    "BedrockBase": _INVOKE,
    "BedrockEmbeddings": Dialect("aws", _CONVERSE.url_fields),
    "ChatGroq": _usual("groq", "groq_api_base", "max_completion_tokens", "max_tokens"),
    "ChatMistralAI": _usual("mistral", "endpoint", "max_tokens"),
    "MistralAIEmbeddings": Dialect("mistral", ("endpoint",)),
    "ChatOpenRouter": _usual(
        "openrouter", "openrouter_api_base", "max_completion_tokens", "max_tokens"
    ),
    "ChatOllama": _OLLAMA,
    "OllamaLLM": _OLLAMA,
    "OllamaEmbeddings": Dialect("ollama"),
}
_LOCAL_CLASS_NAMES = frozenset(
    {
        *("ChatLlamaCpp", "LlamaCpp", "LlamaCppEmbeddings", "GPT4All", "GPT4AllEmbeddings", "VLLM"),
        *("HuggingFacePipeline", "HuggingFaceEmbeddings", "FastEmbedEmbeddings", "MLXPipeline"),
        *("HuggingFaceBgeEmbeddings", "HuggingFaceInstructEmbeddings", "SpacyEmbeddings"),
        *("OpenVINOEmbeddings", "Model2vecEmbeddings", "CTransformers", "ChatMLX", "Ollama"),
    }
)
_COMMON_LIMIT_FIELDS = (
    "max_tokens",
    "max_output_tokens",
    "max_completion_tokens",
    "max_new_tokens",
)


def dialect_of(model: Any, fields: Mapping[str, Any], kwargs: Mapping[str, Any]) -> Dialect:
    model_class: type = type(model)
    dialect = _dialect_of_class(model_class)
    if dialect is _OPENAI:
        if _knows_only_max_tokens(url_of(fields, dialect)) and not _uses_responses(model, kwargs):
            return _OPENAI_WITH_MAX_TOKENS
    elif dialect is _INVOKE and fields.get("beta_use_converse_api"):
        return _CONVERSE
    if (
        "max_tokens" in kwargs
        and dialect.limits is _OPENAI.limits
        and "max_completion_tokens" in model._default_params
        and _uses_responses(model, kwargs)
    ):
        # On the way to the Responses API, the model's own limit overwrites this argument.
        first = ((CALL, ("max_completion_tokens",)), (FIELD, ("max_tokens",)))
        return replace(dialect, limits=(_EXTRA_BODY, *first, *dialect.limits[1:]))
    return dialect


def url_of(fields: Mapping[str, Any], dialect: Dialect) -> str | None:
    for key in dialect.url_fields:
        if (url := fields.get(key)) and isinstance(url, str):
            return url
    # OpenAI's SDK reads OPENAI_BASE_URL by itself, and may have been handed over ready-made.
    if "openai_api_base" in dialect.url_fields:
        sdk = getattr(fields.get("client") or fields.get("async_client"), "_client", None)
        return None if sdk is None else str(sdk.base_url)
    return None


@functools.lru_cache(256)
def _knows_only_max_tokens(url: str | None) -> bool:
    return bool(_KNOWS_ONLY_MAX_TOKENS.match(url or ""))


def _uses_responses(model: Any, kwargs: Mapping[str, Any]) -> bool:
    """Completion models share the dialect, but have no such API."""
    uses = getattr(model, "_use_responses_api", None)
    return bool(uses and uses({**model._default_params, **kwargs}))


@functools.lru_cache(256)
def _dialect_of_class(model_class: type) -> Dialect:
    names = [base.__name__ for base in model_class.__mro__]
    if known := next(filter(None, map(_BY_CLASS_NAME.get, names)), None):
        return known
    # `ChatCohere` is Cohere's, and so on.
    provider = names[0].lower().removeprefix("chat").removesuffix("embeddings").removesuffix("llm")
    if _LOCAL_CLASS_NAMES.intersection(names):
        provider = LOCAL
    elif is_local(provider):
        provider = ""  # a class of the program's own is not free because it is called `LocalLLM`
    fields = getattr(model_class, "model_fields", {})
    if key := next((key for key in _COMMON_LIMIT_FIELDS if key in fields), None):
        return _usual(provider or "unknown", "base_url", key)
    return Dialect(provider or "unknown")
