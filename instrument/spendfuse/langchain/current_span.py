"""Makes a workflow's or tool's span current for the program's code inside it."""

from __future__ import annotations

from contextvars import ContextVar
from types import ModuleType
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace

from spendfuse import faults, runtime
from spendfuse.langchain.places import recall

# So that a span which the program opens inside ours stays current for its own inner steps.
_attached: ContextVar[object] = ContextVar("spendfuse_attached", default=None)


def hook_step_contexts(module: ModuleType) -> None:
    """A step's code runs in a copy of the context, which is then dropped: nothing to detach."""
    original = module._set_config_context

    def set_config_context(config: Any, *args: Any, **kwargs: Any) -> Any:
        if runtime.active is not None and runtime.active.spans.is_on:
            _attach(config)
        return original(config, *args, **kwargs)

    vars(module)["_set_config_context"] = set_config_context


@faults.contained("making a span current")
def _attach(config: Any) -> None:
    place = recall(getattr(config.get("callbacks"), "parent_run_id", None))
    if place is not None and place.span is not None and place.span is not _attached.get():
        _attached.set(place.span)
        otel_context.attach(trace.set_span_in_context(place.span))
