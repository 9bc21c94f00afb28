"""Makes each item of a `batch` a branch, for `branches` limits and the audit."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any

from spendfuse import faults, runtime
from spendfuse.guard.scope import current, ids, release
from spendfuse.langchain.clients import describe
from spendfuse.langchain.patching import Function, like, wrap


def hook_batches(module: ModuleType) -> None:
    for name in ("batch", "abatch", "batch_as_completed", "abatch_as_completed"):
        wrap(module.Runnable, name, lambda original: like(original, _branching(original)))


def hook_completion_batches(base: type) -> None:
    wrap(base, "batch", lambda original: like(original, _item_by_item(base, original)))
    wrap(base, "abatch", lambda original: like(original, _item_by_item(base, original)))


class _Branches:
    """Stands in for a runnable in the default `batch`, which only ever invokes it."""

    def __init__(self, runnable: Any) -> None:
        self._runnable = runnable
        self._fan_out = ids.getrandbits(64)
        self._items = itertools.count()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runnable, name)

    def invoke(self, *args: Any, **kwargs: Any) -> Any:
        with self._branch():
            return self._runnable.invoke(*args, **kwargs)

    async def ainvoke(self, *args: Any, **kwargs: Any) -> Any:
        with self._branch():
            return await self._runnable.ainvoke(*args, **kwargs)

    @contextmanager
    def _branch(self) -> Iterator[None]:
        scope = current.get()
        branch = (self._fan_out, next(self._items))
        token = current.set(replace(scope, branches=(*scope.branches, branch)))
        try:
            yield
        finally:
            release(token)


def _branching(original: Function) -> Function:
    def batch(runnable: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(_Branches(runnable) if runtime.active else runnable, *args, **kwargs)

    return batch


def _item_by_item(base: type, original: Function) -> Function:
    """A completion model sends a batch as one request, which only one run and tenant can pay."""

    def batch(model: Any, /, inputs: Any, config: Any = None, **kwargs: Any) -> Any:
        apart = isinstance(config, list) and len(config) > 1 and _is_billed(model, kwargs)
        if apart:
            return getattr(super(base, model), original.__name__)(inputs, config, **kwargs)
        return original(model, inputs, config, **kwargs)

    return batch


@faults.contained("pricing a batch")
def _is_billed(model: Any, kwargs: dict[str, Any]) -> bool:
    if runtime.active is None:
        return False
    book = runtime.active.policy.book
    client = describe(model, kwargs, book)
    rates = book.rates(client.provider, client.model, client.tier, 0)
    return rates is not None and rates.output_nano > 0
