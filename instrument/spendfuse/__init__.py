"""Prices every LangChain model call, and stops the one that would break a budget."""

# Names load on first use: every Python program imports this package once a variable is set.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from spendfuse.api import (
        Budget,
        Report,
        aensure,
        ensure,
        flush,
        labels,
        on_kill,
        remaining,
        run,
    )
    from spendfuse.errors import BudgetExceeded, ConfigurationError, Killed
    from spendfuse.instrumentor import SpendfuseInstrumentor
    from spendfuse.kill_handlers import Kill

__all__ = [
    "Budget",
    "BudgetExceeded",
    "ConfigurationError",
    "Kill",
    "Killed",
    "Report",
    "SpendfuseInstrumentor",
    "aensure",
    "ensure",
    "flush",
    "labels",
    "on_kill",
    "remaining",
    "run",
]

_HOMES = {
    "BudgetExceeded": "errors",
    "ConfigurationError": "errors",
    "Killed": "errors",
    "Kill": "kill_handlers",
    "SpendfuseInstrumentor": "instrumentor",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'spendfuse' has no attribute {name!r}")
        module = __import__(f"spendfuse.{_HOMES.get(name, 'api')}", fromlist=[name])
        value = globals()[name] = getattr(module, name)
        return value
