"""The link's threads, which carry nothing of the program's context and never hold up its exit."""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import Callable

from opentelemetry.instrumentation.utils import suppress_instrumentation

from spendfuse import faults


def spawn(name: str, work: Callable[[], object]) -> threading.Thread | None:
    """None if no thread can be started, as late in an interpreter's shutdown."""

    pid = os.getpid()

    def run() -> None:
        try:
            with suppress_instrumentation():
                work()
        except Exception:
            faults.report(f"running the {name} thread")
        if pid != os.getpid():
            # A gevent thread that has outlived a fork: ending it would print a KeyError.
            threading.Event().wait()

    thread = threading.Thread(target=run, name=f"spendfuse-{name}", daemon=True)
    try:
        contextvars.Context().run(thread.start)
    except RuntimeError:
        return None
    return thread


def run_within(timeout_seconds: float, name: str, work: Callable[[], object]) -> None:
    """Wait no longer than that, whatever a name lookup or a lock does."""
    if thread := spawn(name, work):
        thread.join(timeout_seconds)
    else:
        work()
