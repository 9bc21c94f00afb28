"""Tells models that only pass calls on to other models from those that are billed themselves."""

from __future__ import annotations

from typing import Any

_wraps_another: dict[type, bool] = {}


def wraps_another(model: Any) -> bool:
    """As its class was last seen to behave; at first, whether it has a model among its fields."""
    known = _wraps_another.get(type(model))
    if known is None:
        from langchain_core.embeddings import Embeddings
        from langchain_core.runnables import Runnable

        kind = Embeddings if isinstance(model, Embeddings) else Runnable
        fields = {
            **getattr(model, "__dict__", {}),
            **(getattr(model, "__pydantic_private__", None) or {}),
        }
        known = _wraps_another[type(model)] = any(_holds(value, kind) for value in fields.values())
    return known


def learn(model: Any, *, wraps: bool) -> None:
    _wraps_another[type(model)] = wraps


def _holds(value: object, kind: type) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(isinstance(each, kind) for each in value[:16])
    return isinstance(value, kind)
