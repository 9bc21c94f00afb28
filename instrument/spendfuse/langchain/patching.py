"""Puts wrappers on LangChain's classes."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from spendfuse import faults

Function = Callable[..., Any]
# Takes the function to wrap, and returns the wrapper.
Wrapping = Callable[[Function], Function]


def wrap(owner: type, name: str, wrapping: Wrapping) -> None:
    """Wrap a method, the class's own or an inherited one, unless that is done already.

    These are plain functions, which cost less on every call than wrapt's proxies do.
    """
    original = inspect.getattr_static(owner, name)
    if getattr(original, "spendfuse_wrapping", None) is wrapping:
        return
    if isinstance(original, staticmethod | classmethod) or hasattr(original, "cache_info"):
        return  # a memoised method's hits are free, and its misses reach another hook
    if getattr(original, "__isabstractmethod__", False):
        return
    wrapper = functools.wraps(original)(wrapping(getattr(owner, name)))
    # LangChain reads some of these signatures on every call.
    vars(wrapper).update(spendfuse_wrapping=wrapping, __signature__=inspect.signature(original))
    setattr(owner, name, wrapper)


def like(original: Function, wrapper: Function) -> Function:
    """Give a plain wrapper its original's kind: frameworks ask before they await or iterate."""

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from wrapper(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        async with contextlib.aclosing(wrapper(*args, **kwargs)) as items:
            async for item in items:
                yield item

    if inspect.iscoroutinefunction(original):
        return coroutine
    if inspect.isasyncgenfunction(original):
        return async_generator
    return generator if inspect.isgeneratorfunction(original) else wrapper


def for_subclasses(base: type, hook: Callable[[type], None]) -> None:
    """Run the hook on every subclass, those defined later too, parents first."""
    safe_hook = faults.contained("hooking a class")(hook)
    inherited = vars(base).get("__init_subclass__")

    def init_subclass(subclass: Any, /, **kwargs: Any) -> None:
        if inherited is None:
            super(base, subclass).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        else:
            inherited.__func__(subclass, **kwargs)
        safe_hook(subclass)

    base.__init_subclass__ = classmethod(init_subclass)  # type: ignore[method-assign,assignment]
    subclasses: list[type] = base.__subclasses__()
    for subclass in subclasses:
        safe_hook(subclass)
        subclasses += subclass.__subclasses__()
