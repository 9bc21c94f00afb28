"""Tells a name given as `run_name` from a runnable's default one, which callbacks don't."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from types import ModuleType
from typing import Any

_LANGCHAINS_OWN = ("check_sync_or_async", "load_history", "insert_history")

# Of the configuration last read here. Each runnable reads its own just before it starts.
_latest: ContextVar[object] = ContextVar("spendfuse_run_name", default=None)
given_name = _latest.get


def hook_run_names(config_module: ModuleType) -> None:
    original = config_module.ensure_config

    def ensure_config(*args: Any, **kwargs: Any) -> Any:
        ensured = original(*args, **kwargs)
        if (name := ensured.get("run_name")) is not given_name() and name not in _LANGCHAINS_OWN:
            _latest.set(name)
        return ensured

    # Modules that were imported earlier have their own reference to it.
    for name, module in list(sys.modules.items()):
        if name.startswith(("langchain", "langgraph")):
            members = getattr(module, "__dict__", {})
            if members.get("ensure_config") is original:
                members["ensure_config"] = ensure_config
