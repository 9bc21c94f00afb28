"""Which measures and actions work in which scope, and a `limit` read accordingly."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, PlainSerializer, ValidationInfo, WithJsonSchema

from spendfuse.rules.labels import LOCAL_SCOPES
from spendfuse.rules.measures import BILLED_MEASURES, MEASURES, Measure, json_amount, parse_amount
from spendfuse.rules.problems import Mistake, listed
from spendfuse.rules.reading import SCALAR_SCHEMA, known_keys, reject

Action = Literal["block", "alert", "trim", "downgrade", "wait", "kill"]
ACTIONS: tuple[Action, ...] = get_args(Action)
Scope = Literal["call", "run", "process", "shared"]

_MEASURE_SCOPES: dict[Measure, tuple[Scope, ...]] = {
    "seconds": ("call", "run"),
    "messages": ("call",),
    "retrieved_tokens": ("call",),
    "tool_repeats": ("run",),
    "node_visits": ("run",),
    "branches": ("run",),
}
# These are counted where no model is being called.
_WITHOUT_MODEL = ("retrieved_tokens", "tool_repeats", "node_visits")
_HINTS = {
    **dict.fromkeys(("cost", "dollars", "budget", "spend", "amount"), "did you mean `usd`?"),
    **dict.fromkeys(("eur", "gbp"), "prices are in US dollars; use `usd`"),
    **dict.fromkeys(("time", "timeout", "duration"), "did you mean `seconds`?"),
    "requests": "did you mean `calls`?",
    "steps": "did you mean `node_visits`?",
    "prompt_tokens": "did you mean `input_tokens`?",
    "completion_tokens": "did you mean `output_tokens`?",
    "max_tokens": "did you mean `output_tokens`?",
    **dict.fromkeys(("window", "action", "per"), "it belongs beside `limit`, not inside it"),
}


def scope_of(per: Collection[str]) -> Scope:
    return next((scope for scope in LOCAL_SCOPES if scope in per), "shared")


def action_conflict(action: Action, rule: Mapping[str, Any]) -> str | None:
    """Why a rule can't take this action. `rule` holds those of its keys that are valid."""
    scope = scope_of(rule["per"]) if "per" in rule else None
    if action == "trim" and scope not in ("call", None):
        return "`trim` shortens one call, so it needs `per: call`"
    if action == "kill" and scope not in ("shared", None):
        return f"`kill` is for shared rules; use `block` with `per: {scope}`"
    if action in ("downgrade", "wait") and scope == "call":
        return f"`{action}` acts once a limit is spent, and `per: call` starts afresh at each call"
    if action == "wait" and rule.get("window", "invalid") is None:
        return "`wait` waits for the next window, so it needs a `window`, such as `minute`"
    return None


def measure_conflict(measure: Measure, rule: Mapping[str, Any]) -> str | None:
    """Why a rule can't limit this measure. `rule` holds those of its keys that are valid."""
    scope = scope_of(rule["per"]) if "per" in rule else None
    action = rule.get("action")
    if measure == "calls" and scope == "call":
        return "`calls` can't be limited with `per: call`; use `per: run`, or a label"
    if measure in BILLED_MEASURES:
        return None
    if scope and scope not in _MEASURE_SCOPES[measure]:
        return f"`{measure}` needs {listed(f'`per: {s}`' for s in _MEASURE_SCOPES[measure])}"
    if action == "downgrade":
        return f"`downgrade` can't act on `{measure}`; give it a `block` rule of its own"
    if rule.get("window"):
        return f"`{measure}` is counted over a whole {scope or 'run'}, so it takes no `window`"
    named = (*rule.get("per", ()), *rule.get("match", ()))
    if measure in _WITHOUT_MODEL and ("model" in named or "provider" in named):
        return f"`{measure}` is counted outside model calls, which have no `model` or `provider`"
    return None


def _read_limit(typed: object, info: ValidationInfo) -> dict[Measure, int]:
    if not isinstance(typed, Mapping) or not typed:
        raise ValueError("a limit names what it counts, as in `limit: {usd: 5, calls: 100}`")
    amounts, mistakes = known_keys(typed, MEASURES, "measure", _HINTS)
    limit = {}
    for measure, amount in amounts.items():
        if conflict := measure_conflict(measure, info.data or {}):
            mistakes.append(Mistake((measure,), conflict))
        try:
            limit[measure] = parse_amount(measure, amount)
        except ValueError as error:
            mistakes.append(Mistake((measure,), f"{measure}: {error}"))
    reject(mistakes)
    return limit


def _write_limit(limit: dict[Measure, int]) -> dict[str, Any]:
    return {measure: json_amount(measure, amount) for measure, amount in limit.items()}


Limit = Annotated[
    dict[Measure, int],
    BeforeValidator(_read_limit),
    PlainSerializer(_write_limit),
    WithJsonSchema(
        {
            "type": "object",
            "properties": dict.fromkeys(MEASURES, SCALAR_SCHEMA),
            "additionalProperties": False,
            "minProperties": 1,
        }
    ),
]
