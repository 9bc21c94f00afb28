"""Runs a last step however the process ends: exit, SIGTERM, or a multiprocessing child's return."""

from __future__ import annotations

import atexit
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol


class Closable(Protocol):
    def close(self) -> None: ...

    def is_busy(self) -> bool:
        """Whether `close` would wait for a lock that the calling thread may be holding."""


_RESEND_SECONDS = 0.005
_MAX_RESENDS = 10

_open: list[Closable] = []
_resends = 0
_served_pid = 0
_forking = threading.local()
_set_handler, _get_handler = signal.signal, signal.getsignal


def watch(closable: Closable) -> None:
    """The default for SIGTERM runs no exit handlers, so a handler of ours stands in for it."""
    _open.append(closable)
    if not hasattr(signal, "pthread_sigmask"):
        return
    if not _served_pid:
        _hide_handler()
    serve_this_process()
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and _get_handler(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def serve_this_process() -> None:
    """From now on, also stand in where the program puts the default back, as uvicorn does."""
    global _served_pid
    _served_pid = os.getpid()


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


def _hide_handler() -> None:
    """Programs act on whether they find the default, so they must find it in place of ours."""
    set_handler, get_handler = signal.signal, signal.getsignal

    def disguised(handler: Any) -> Any:
        return signal.SIG_DFL if handler is _on_sigterm else handler

    @functools.wraps(set_handler)
    def set_signal(signalnum: int, handler: Any) -> Any:
        # The kernel spares process 1 the default.
        stands_in = _open and signalnum == signal.SIGTERM and _served_pid == os.getpid() != 1
        if stands_in and handler is signal.SIG_DFL:
            handler = _on_sigterm
        return disguised(set_handler(signalnum, handler))

    @functools.wraps(get_handler)
    def get_signal(signalnum: int) -> Any:
        return disguised(get_handler(signalnum))

    vars(signal).update(signal=set_signal, getsignal=get_signal)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    global _resends
    if _get_handler(number) is not _on_sigterm:
        return  # the program's own handler is passing the signal on to the one before it
    if _resends < _MAX_RESENDS and any(closable.is_busy() for closable in _open):
        _resends += 1
        threading.Timer(_RESEND_SECONDS, os.kill, (os.getpid(), number)).start()
        return
    _set_handler(number, signal.SIG_DFL)
    try:
        _close_all()
    finally:
        signal.raise_signal(number)


# Python forgets a signal that a child gets while it is being born, and pools end their workers
# by SIGTERM at any moment. So a forked child gets the default back, and a sibling delivers for it.
def _before_fork() -> None:
    _forking.mask = None
    if _get_handler(signal.SIGTERM) is _on_sigterm:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    if _forking.mask is not None:
        _set_handler(signal.SIGTERM, signal.SIG_DFL)
    _after_fork()


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
