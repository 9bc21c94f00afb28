"""Reads from any LangChain client what a request may cost, and makes changed copies of it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from spendfuse.guard.demand import UNKNOWN_MAX_OUTPUT_TOKENS
from spendfuse.langchain.dialects import CALL, FIELD, MODEL_KWARGS, Dialect, dialect_of, url_of
from spendfuse.pricing.book import PriceBook

Kwargs = dict[str, Any]

_NAME_FIELDS = ("model_name", "model", "model_id")
_NAME_ARGUMENTS = ("model", "model_id", "modelId")
_DEPLOYMENT_FIELDS = ("deployment_name", "deployment")
# Options that, once given, stand in for all of the model's own settings.
_WHOLE_CONFIGS = ("inferenceConfig", "inference_config", "options")
_STORED_CONTEXT = (
    "previous_response_id",
    "conversation",
    "cached_content",
    "previous_interaction_id",
)
# Tools that the provider runs, as a tool's `type` begins, or as Google keys them.
_SERVER_TOOLS = (
    *("web_search", "web_fetch", "file_search", "x_search", "live_search", "browser_search"),
    *("code_interpreter", "code_execution", "image_generation", "mcp", "advisor", "openrouter:"),
    *("google_search", "google_maps", "url_context", "enterprise_web_search", "retrieval"),
)
_SERVER_TOOL_OPTIONS = ("web_search_options", "search_parameters", "plugins", "mcp_servers")
_RARE_OPTIONS = (
    *_STORED_CONTEXT,
    *_SERVER_TOOL_OPTIONS,
    *("extra_body", "thinking", "additional_model_request_fields", "service_tier", "speed"),
    *("cache_control", "candidate_count", "best_of", "generation_config", "use_responses_api"),
)
_LEAST_RESPONSES_TOKENS = 16  # OpenAI's Responses API rejects a lower limit
_REASONING_OPTIONS = ("reasoning", "reasoning_effort", "effort", "thinking", "verbosity")
_LIMIT_NAMED = re.compile(
    r"max[_ ]?(completion|output|new)?[_ ]?tokens|maximum (output )?tokens|context length", re.I
)
_TOO_HIGH = re.compile(
    r"too (large|high|big)|exceed|at most|less than|range|maximum|<=|\d > \d|greater than \d", re.I
)


@dataclass(slots=True)
class Client:
    provider: str
    model: str
    output_limit: int | None  # the request's own
    max_output_tokens: int  # the model's
    n: int = 1
    tier: str | None = None
    min_output_tokens: int = 1
    server_tools: int = 0  # calls of the provider's own tools to allow for
    cache_writes: bool = False  # asked for in an argument; messages and tools can ask too
    stored_context: bool = False  # the provider adds input that the request doesn't show


def describe(model: Any, kwargs: Kwargs, book: PriceBook) -> Client:
    """`model` is a chat model, an LLM or embeddings; `kwargs` are the call's arguments."""
    fields = getattr(model, "__dict__", {})
    dialect = dialect_of(model, fields, kwargs)
    options = _options(fields, kwargs)
    own_name = _model_name(model, fields, dialect, book)
    name = _name_given(kwargs, options) or own_name
    profile = fields.get("profile") if name == own_name else None
    client = Client(
        book.provider_for(dialect.provider, url_of(fields, dialect), name),
        name,
        _limit_sent(_limits_given(dialect, fields, kwargs, options), options),
        book.max_output_tokens(name)
        or (profile and _positive(profile.get("max_output_tokens")))
        or UNKNOWN_MAX_OUTPUT_TOKENS,
        _positive(options.get("n")) or 1,
    )
    if any(map(options.get, _RARE_OPTIONS)) or "web_search_options" in options:
        _describe_options(client, options, fields)
    for tool in options.get("tools") or ():
        client.server_tools += _server_tool_calls(tool)
    return client


def with_output_limit(model: Any, kwargs: Kwargs, tokens: int) -> tuple[Any, Kwargs] | None:
    """A copy whose replies end by `tokens`; None if this client has no known way to say so."""
    fields = getattr(model, "__dict__", {})
    dialect = dialect_of(model, fields, kwargs)
    options = _options(fields, kwargs)
    if dialect.new_limit is None or _drops_its_limit(options):
        return None
    limits = _limits_given(dialect, fields, kwargs, options)
    tokens = min(tokens, _limit_sent(limits, options) or tokens)
    places = list(limits)
    # Some servers refuse a request that has two spellings, so add one only if there is none.
    if not places or dialect.new_limit[0] == CALL:
        places.append(dialect.new_limit)

    update: dict[str, Any] = {}
    kwargs = dict(kwargs)
    for place, key in places:
        if place == FIELD:
            update[key] = tokens
        elif place == CALL:
            kwargs[key] = tokens
        elif place == MODEL_KWARGS:
            update[place] = {**update.get(place, fields[place]), key: tokens}
        else:
            kwargs[place] = {**(kwargs.get(place) or options.get(place) or {}), key: tokens}
    return model.model_copy(update=update), kwargs


def with_model(model: Any, kwargs: Kwargs, name: str) -> tuple[Any, Kwargs]:
    """A copy that calls the model `name` (on Azure, that deployment) at the same provider."""
    fields = vars(model)
    update: dict[str, Any] = {key: name for key in _NAME_FIELDS if key in fields}
    if fields.get("deployment_name"):
        update |= _at_deployment(fields, name)
    if "base_model_id" in fields:
        # Bedrock's clients keep what they worked out from the first model's id.
        maker = re.search(r"([a-z0-9]+)\.[a-z][^./]*(\.\d[^./]*)*$", name)
        update |= {"base_model_id": None, "provider": maker[1] if maker else fields["provider"]}
    if hasattr(inner := fields.get("client"), "_generate"):
        update["client"] = with_model(inner, {}, name)[0]
    kwargs = _without(kwargs, _NAME_ARGUMENTS)
    for source, target in ((fields, update), (kwargs, kwargs)):
        for place in ("extra_body", MODEL_KWARGS):
            if source.get(place):
                target[place] = _without(source[place], _NAME_ARGUMENTS)
    copy = model.model_copy(update=update)
    if "profile" not in fields:
        return copy, kwargs

    copy.profile = None
    with contextlib.suppress(Exception):  # as LangChain does when it builds a model
        copy.profile = copy._resolve_model_profile()
    profile = copy.profile or {}
    options = _options(vars(copy), kwargs)
    unsupported = _unsupported_options(profile, options, is_claude="claude" in name)
    update = {key: None for key in unsupported if key in fields}
    if fields.get(MODEL_KWARGS):
        update[MODEL_KWARGS] = _without(copy.model_kwargs, unsupported)
    copy, kwargs = copy.model_copy(update=update), _without(kwargs, unsupported)
    limits = _limits_given(dialect_of(copy, fields, kwargs), vars(copy), kwargs, options)
    own_limit = _limit_sent(limits, options)
    if own_limit and own_limit > (most := profile.get("max_output_tokens") or own_limit):
        return with_output_limit(copy, kwargs, most) or (copy, kwargs)
    return copy, kwargs


def rejected_output_limit(error: BaseException) -> bool:
    """Whether the provider refused a request because its output limit was too high."""
    text = str(error)[:2000]
    return bool(_LIMIT_NAMED.search(text) and _TOO_HIGH.search(text)) and not re.search(
        r"rate.?limit|\b429\b", text, re.I
    )


def _options(fields: Mapping[str, Any], kwargs: Kwargs) -> Mapping[str, Any]:
    model_kwargs = fields.get(MODEL_KWARGS)
    return {**fields, **(model_kwargs or {}), **kwargs} if model_kwargs or kwargs else fields


def _first_text(holder: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    for key in keys:
        if (value := holder.get(key)) and isinstance(value, str):
            return value
    return None


def _positive(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 1 <= value < 2**53 else None


def _name_given(kwargs: Kwargs, options: Mapping[str, Any]) -> str | None:
    """A name that is sent in place of the model's own."""
    for holder in (options.get("extra_body"), kwargs, options.get(MODEL_KWARGS)):
        if holder and isinstance(holder, dict) and (name := _first_text(holder, _NAME_ARGUMENTS)):
            return name
    return None


def _model_name(model: Any, fields: Mapping[str, Any], dialect: Dialect, book: PriceBook) -> str:
    name = _first_text(fields, _NAME_FIELDS)
    if dialect.provider == "azure" and (deployment := _first_text(fields, _DEPLOYMENT_FIELDS)):
        # Left unsaid, the model's name is a default that has nothing to do with the deployment.
        named = not model.model_fields_set.isdisjoint(_NAME_FIELDS)
        if not name or not named or book.has_own_price(deployment):
            return deployment
        version = fields.get("model_version")
        return f"{name}-{version}" if version and version not in name else name
    if name is None:
        return _name_by_asking(model)
    if "application-inference-profile" in name and not book.has_own_price(name):
        return fields.get("base_model_id") or name
    return name.removeprefix("models/")


def _name_by_asking(model: Any) -> str:
    """For a class that keeps its model's name in no usual field, or has none."""
    for key in _NAME_FIELDS:
        if hasattr(type(model), key) and isinstance(name := getattr(model, key), str):
            return name
    # This is the program's own code, and may fail as it likes.
    with contextlib.suppress(Exception):
        if _overrides(model, "_get_ls_params") and (
            name := model._get_ls_params().get("ls_model_name")
        ):
            return str(name)
        if _overrides(model, "_identifying_params") and (
            name := _first_text(model._identifying_params, _NAME_FIELDS)
        ):
            return name
        return str(model._llm_type)
    return type(model).__name__


def _overrides(model: object, attribute: str) -> bool:
    member = getattr(type(model), attribute)
    return not getattr(member, "fget", member).__module__.startswith("langchain_core.")


def _limits_given(
    dialect: Dialect, fields: Mapping[str, Any], kwargs: Kwargs, options: Mapping[str, Any]
) -> dict[tuple[str, str], object]:
    """Each spelling of the output limit that the request has, by place and key, strongest first."""
    limits: dict[tuple[str, str], object] = {}
    for place, keys in dialect.limits:
        holder = fields if place == FIELD else kwargs if place == CALL else options.get(place)
        if not holder or not isinstance(holder, dict):
            continue
        for key in keys:
            # An argument of None takes the model's limit off.
            if key in holder and (place != FIELD or holder[key] is not None):
                limits[place, key] = holder[key]
        if place in _WHOLE_CONFIGS and holder.keys().isdisjoint(keys):
            limits[place, keys[0]] = None
    return limits


def _limit_sent(limits: Mapping[tuple[str, str], object], options: Mapping[str, Any]) -> int | None:
    """A lower limit that another spelling overrides bounds nothing."""
    if not limits or _drops_its_limit(options):
        return None
    return _positive(next(iter(limits.values())))


def _drops_its_limit(options: Mapping[str, Any]) -> bool:
    """Bedrock's client leaves the limit out when Nova reasons at its highest effort."""
    extra = options.get("additional_model_request_fields") or {}
    return bool(extra) and extra.get("reasoningConfig", {}).get("maxReasoningEffort") == "high"


def _describe_options(
    client: Client, options: Mapping[str, Any], fields: Mapping[str, Any]
) -> None:
    for nested in ("extra_body", "additional_model_request_fields", "generation_config"):
        if isinstance(options.get(nested), dict):
            options = {**options, **options[nested]}
    client.n = max(_positive(options.get(key)) or 1 for key in ("n", "best_of", "candidate_count"))
    tier = "fast" if options.get("speed") == "fast" else options.get("service_tier")
    client.tier = tier.lower() if isinstance(tier, str) else None
    if options.get("use_responses_api"):
        client.min_output_tokens = _LEAST_RESPONSES_TOKENS
    for thinking in (options.get("thinking"), fields.get("thinking")):
        if isinstance(thinking, dict) and (budget := _positive(thinking.get("budget_tokens"))):
            client.min_output_tokens = max(client.min_output_tokens, budget + 1)
    client.server_tools = sum(options.get(key) not in (None, []) for key in _SERVER_TOOL_OPTIONS)
    client.cache_writes = bool(options.get("cache_control"))
    client.stored_context = any(map(options.get, _STORED_CONTEXT))


def _server_tool_calls(tool: object) -> int:
    described = tool if isinstance(tool, dict) else getattr(tool, "__dict__", {})
    if isinstance(kind := described.get("type"), str):
        return (_positive(described.get("max_uses")) or 1) if kind.startswith(_SERVER_TOOLS) else 0
    return sum(key.startswith(_SERVER_TOOLS) and described[key] is not None for key in described)


def _at_deployment(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Azure's SDK has the deployment in its URL, so the copy needs SDK clients of its own."""

    def moved(sdk: Any) -> Any:
        url = re.sub(r"(?<=/deployments/)[^/]+", lambda _: name, str(sdk.base_url))
        return sdk.with_options(base_url=url)

    update: dict[str, Any] = {"deployment_name": name}
    if "model_version" in fields:
        update["model_version"] = ""
    for key in ("root_client", "root_async_client"):
        if fields.get(key):
            update[key] = moved(fields[key])
    for key in ("client", "async_client"):
        if resource := fields.get(key):
            update[key] = type(resource)(moved(resource._client))
    return update


def _unsupported_options(
    profile: Mapping[str, Any], options: Mapping[str, Any], *, is_claude: bool
) -> list[str]:
    """Options meant for the first model that its stand-in would refuse."""
    unsupported = ["temperature", "top_p"] if profile.get("temperature") is False else []
    if profile.get("reasoning_output") is False:
        return [*unsupported, *_REASONING_OPTIONS, "thinking_budget", "thinking_config"]
    if is_claude and profile and not profile.get("reasoning_effort_levels"):
        unsupported += ["reasoning_effort", "effort"]
        if (options.get("thinking") or {}).get("type") == "adaptive":
            unsupported.append("thinking")
    return unsupported


def _without(options: Mapping[str, Any], keys: Container[str]) -> Kwargs:
    return {key: value for key, value in options.items() if key not in keys}
