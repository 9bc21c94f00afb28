"""Hook G: carries the run, labels and budgets into the program's threads and pools."""

from __future__ import annotations

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import ModuleType
from typing import Any

from spendfuse import faults, runtime
from spendfuse.guard.scope import NO_SCOPE, Scope, current
from spendfuse.langchain.patching import Function, wrap
from spendfuse.langchain.places import Carried, ambient_config, locate

# Set while a pool starts threads of its own, which will serve whoever comes later.
_in_pool = threading.local()
# LangChain's own pool copies the whole context by itself.
_copying_pools: list[type] = []


def hook_threads(config_module: ModuleType) -> None:
    ambient_config.bind(config_module.var_child_runnable_config)
    _copying_pools.append(config_module.ContextThreadPoolExecutor)
    wrap(threading.Thread, "start", _start)
    wrap(ThreadPoolExecutor, "submit", _submit)


def hook_thread_pool(pools: ModuleType) -> None:
    wrap(pools.ThreadPool, "__init__", _without_scope)
    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        wrap(pools.ThreadPool, name, _submit)


@faults.contained("following a run into a thread")
def _capture(*, outlives_run: bool) -> Scope | None:
    program, scope = runtime.active, current.get()
    if program is None or (scope is NO_SCOPE and ambient_config.get() is None):
        return None
    site = locate(program, None)
    if ambient_config.get() is None and scope.carried is None and scope.run is None:
        site.place.is_step = False  # there is no run to carry: each invoke there is its own
    carried = Carried(site.place, site.labels, None, outlives_run)
    return replace(
        site.scope, run=None, carried=carried, lender=site.scope if outlives_run else None
    )


def _under(scope: Scope, work: Function, /, *args: Any, **kwargs: Any) -> Any:
    token = current.set(scope)
    try:
        return work(*args, **kwargs)
    finally:
        current.reset(token)


def _start(original: Function) -> Function:
    def start(thread: threading.Thread) -> Any:
        if not getattr(_in_pool, "value", False) and (scope := _capture(outlives_run=True)):
            work = thread.run

            def run() -> None:
                vars(thread).pop("run", None)
                _under(scope, work)

            vars(thread)["run"] = run
        return original(thread)

    return start


def _without_scope(original: Function) -> Function:
    def quietly(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        _in_pool.value = True
        try:
            return original(pool, *args, **kwargs)
        finally:
            _in_pool.value = False

    return quietly


def _submit(original: Function) -> Function:
    quietly = _without_scope(original)

    def submit(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(pool) not in _copying_pools and (scope := _capture(outlives_run=False)):
            if args:
                args = (functools.partial(_under, scope, args[0]), *args[1:])
            elif "func" in kwargs:
                kwargs["func"] = functools.partial(_under, scope, kwargs["func"])
        return quietly(pool, *args, **kwargs)

    return submit
