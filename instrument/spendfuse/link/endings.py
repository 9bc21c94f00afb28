"""Runs a last step however the process ends: exit, SIGTERM, or a multiprocessing child's return."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import wrapt


class Closable(Protocol):
    def close(self) -> None: ...

    def is_busy(self) -> bool:
        """Whether `close` would wait for a lock that the calling thread may be holding."""


_RESEND_SECONDS = 0.005
_MAX_RESENDS = 10

_open: list[Closable] = []
_resends = 0
_forking = threading.local()


def watch(closable: Closable) -> None:
    _open.append(closable)
    if not hasattr(signal, "pthread_sigmask"):
        return
    # The default for SIGTERM runs no exit handlers. A handler of the program's is left alone.
    if threading.current_thread() is threading.main_thread() and _would_end_us(signal.SIGTERM):
        signal.signal(signal.SIGTERM, _on_sigterm)
    elif not isinstance(signal.raise_signal, wrapt.FunctionWrapper):
        wrapt.wrap_function_wrapper(signal, "raise_signal", _before_raising)


def unwatch(closable: Closable) -> None:
    if closable in _open:
        _open.remove(closable)


def at_child_return(step: Callable[[], object]) -> None:
    """A child of multiprocessing leaves by `os._exit`, after its finalizers."""
    util = sys.modules.get("multiprocessing.util")
    if util is not None and sys.modules["multiprocessing.process"].parent_process() is not None:
        util.Finalize(None, step, exitpriority=-100)


def _close_all() -> None:
    for closable in list(_open):
        closable.close()


def _would_end_us(number: int) -> bool:
    # The kernel spares process 1 the default.
    return (
        number == signal.SIGTERM and signal.getsignal(number) is signal.SIG_DFL and os.getpid() != 1
    )


def _before_raising(wrapped: Any, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Having shut down, uvicorn puts the default back and raises the signal that it caught."""
    if args and _would_end_us(args[0]):
        _close_all()
    return wrapped(*args, **kwargs)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    global _resends
    if signal.getsignal(number) is not _on_sigterm:
        return  # the program's own handler is passing the signal on to the one before it
    if _resends < _MAX_RESENDS and any(closable.is_busy() for closable in _open):
        _resends += 1
        threading.Timer(_RESEND_SECONDS, os.kill, (os.getpid(), number)).start()
        return
    signal.signal(number, signal.SIG_DFL)
    try:
        _close_all()
    finally:
        signal.raise_signal(number)


# Python forgets a signal that a child gets while it is being born, and pools end their workers
# by SIGTERM at any moment. So a forked child gets the default back, and a sibling delivers for it.
def _before_fork() -> None:
    _forking.mask = None
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    if _forking.mask is not None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _after_fork()


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
