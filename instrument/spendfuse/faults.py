"""Keeps Spendfuse's own bugs and troubles away from the host program."""

import functools
import logging
import os
import sys
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from spendfuse.errors import Refusal

P = ParamSpec("P")
T = TypeVar("T")

logger = logging.getLogger("spendfuse")

_said: set[object] = set()


def report(where: str) -> None:
    """Log the exception being handled, once for each line that raises.

    An exception's message may quote a prompt or a secret, so only its type and stack are logged.
    """
    error = sys.exception()
    frames = list(traceback.walk_tb(error.__traceback__)) if error else []
    origin = (type(error), *((frame.f_code, line) for frame, line in frames[-1:]))
    if origin in _said:
        return
    _said.add(origin)
    stack = "".join(traceback.format_tb(error.__traceback__)) if error else ""
    logger.error(
        "spendfuse: internal error while %s; the program goes on\n%s%s",
        where,
        stack,
        type(error).__name__,
        extra={"spendfuse_fault": True},
    )
    # The test suite sets this, to hear of faults in the processes that it starts.
    if fault_file := os.environ.get("SPENDFUSE_FAULT_FILE"):
        with open(fault_file, "a", encoding="utf-8") as file:  # noqa: PTH123
            file.write(f"{where}\n{traceback.format_exc()}\n")


def contained(where: str) -> Callable[[Callable[P, T]], Callable[P, T | None]]:
    """Make a function report its bugs and return None. Refusals and cancellation pass."""

    def decorate(function: Callable[P, T]) -> Callable[P, T | None]:
        @functools.wraps(function)
        def safe(*args: P.args, **kwargs: P.kwargs) -> T | None:
            try:
                return function(*args, **kwargs)
            except Refusal:
                raise
            except Exception:
                report(where)
                return None

        return safe

    return decorate


def warn_once(topic: object, message: str) -> None:
    """Tell the user of something that they can mend, once for each topic."""
    if topic not in _said:
        _said.add(topic)
        logger.warning("spendfuse: %s", message)


def say_error(message: str) -> None:
    """Print what must be seen whatever the program has done to its logging."""
    print(f"spendfuse: {message}", file=sys.stderr, flush=True)
