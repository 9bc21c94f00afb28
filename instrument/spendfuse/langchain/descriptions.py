"""Remembers what was worked out about a model, for as long as its settings stay the same."""

from __future__ import annotations

import weakref
from typing import Any

from spendfuse.langchain.clients import Client, describe, with_output_limit
from spendfuse.langchain.labels import label_text
from spendfuse.pricing.book import PriceBook

_MOST_MODELS = 1024
_NO_FIELDS: dict[str, Any] = {}


class Description:
    """Of one model with one set of call arguments. It must not refer to the model."""

    __slots__ = ("_limited", "_settings", "client", "labels", "operation")

    def __init__(self, model: Any, kwargs: dict[str, Any], book: PriceBook) -> None:
        self.client: Client = describe(model, kwargs, book)
        self.labels = {
            "model": label_text(self.client.model) or type(model).__name__,
            "provider": self.client.provider,
        }
        self.operation = operation_of(model)
        self._limited: tuple[int, Any, dict[str, Any]] | None = None
        self._settings = (book, *map(_snapshot, _settings_of(model, kwargs)))

    def still_fits(self, model: Any, kwargs: dict[str, Any], book: PriceBook) -> bool:
        try:
            # Values that are the same objects, as nearly all are, aren't compared at all.
            return self._settings == (book, *_settings_of(model, kwargs))
        except Exception:  # a value of the program's own that can't be compared
            return False

    def limited(
        self, model: Any, kwargs: dict[str, Any], tokens: int
    ) -> tuple[Any, dict[str, Any]]:
        """The model and arguments with this output limit, or as they are if there is no way."""
        known = self._limited
        if known is None or known[0] != tokens:
            made = with_output_limit(model, kwargs, tokens)
            if made is None:
                return model, kwargs
            changes = {key: value for key, value in made[1].items() if value is not kwargs.get(key)}
            known = self._limited = (tokens, made[0], changes)
        return known[1], {**kwargs, **known[2]}


_by_model_id: dict[int, Description] = {}


def description_of(model: Any, kwargs: dict[str, Any], book: PriceBook) -> Description:
    known = _by_model_id.get(id(model))
    if known is not None and known.still_fits(model, kwargs, book):
        return known
    description = Description(model, kwargs, book)
    if hasattr(type(model), "__weakref__"):
        if known is None:
            if len(_by_model_id) >= _MOST_MODELS:
                _by_model_id.clear()  # their settings may refer back to them, and keep them alive
            weakref.finalize(model, _by_model_id.pop, id(model), None).atexit = False
        _by_model_id[id(model)] = description
    return description


def operation_of(model: Any) -> str:
    bases = {base.__name__ for base in type(model).__mro__}
    if "BaseChatModel" in bases:
        return "chat"
    return "text_completion" if "BaseLLM" in bases else "embeddings"


def _settings_of(model: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    if "run_manager" in kwargs or "stop" in kwargs:
        kwargs = kwargs.copy()
        kwargs.pop("run_manager", None)
        kwargs.pop("stop", None)
    fields = getattr(model, "__dict__", _NO_FIELDS)
    return fields, kwargs, getattr(model, "__pydantic_private__", None)


def _snapshot(value: Any) -> Any:
    """A copy that shows later changes to options, at any depth."""
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    return value
