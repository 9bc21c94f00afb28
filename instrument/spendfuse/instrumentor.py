"""The entry point that `opentelemetry-instrument` loads."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Self

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor


class SpendfuseInstrumentor(BaseInstrumentor):
    if TYPE_CHECKING:  # the base class has no annotations

        def __new__(cls) -> Self: ...

        def uninstrument(self, **kwargs: Any) -> None: ...

    def instrumentation_dependencies(self) -> Collection[str]:
        # None: on a conflict OpenTelemetry skips the instrumentor, and the program runs unguarded.
        return ()

    def instrument(self, **kwargs: Any) -> None:
        """Takes `tracer_provider` and `meter_provider`. May be called more than once."""
        self._is_instrumented_by_opentelemetry = True
        if kwargs.get("skip_dep_check") and "langchain_core" not in sys.modules:
            # Loaded by `opentelemetry-instrument`, for a program that may never use LangChain.
            import spendfuse.tripwire  # noqa: F401
        else:
            from spendfuse.startup import start

            start(kwargs.get("tracer_provider"), kwargs.get("meter_provider"))

    def _uninstrument(self, **kwargs: Any) -> None:
        from spendfuse.startup import stop

        stop()
