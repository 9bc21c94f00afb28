"""Tells models that only pass calls on to other models from those that are billed themselves."""

from __future__ import annotations

from typing import Any

from spendfuse.guard.demand import Demand

_wraps_another: dict[type, bool] = {}
_seen_passing_on: set[type] = set()


def wraps_another(model: Any, demand: Demand) -> bool:
    """As its class was last seen to behave. At first: if it has no price, but holds a model.

    One with a price is admitted like any other, and lets its hold go if it does pass the call on.
    """
    known = _wraps_another.get(type(model))
    if known is None:
        if demand.rates(0) is not None:
            return _wraps_another.setdefault(type(model), False)
        from langchain_core.embeddings import Embeddings
        from langchain_core.runnables import Runnable

        kind = Embeddings if isinstance(model, Embeddings) else Runnable
        fields = {
            **getattr(model, "__dict__", {}),
            **(getattr(model, "__pydantic_private__", None) or {}),
        }
        known = _wraps_another[type(model)] = any(_holds(value, kind) for value in fields.values())
    return known


def has_passed_calls_on(model: Any) -> bool:
    return type(model) in _seen_passing_on


def learn(model: Any, *, wraps: bool) -> None:
    if wraps:
        _seen_passing_on.add(type(model))
    _wraps_another[type(model)] = wraps


def _holds(value: object, kind: type) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(_holds(each, kind) for each in value[:16] if isinstance(each, kind))
    return isinstance(value, kind) and not hasattr(type(value), "tool_call_schema")
