"""The exceptions with which Spendfuse stops a call."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, Self

Cause = Literal[
    "exhausted",
    "too_large",
    "loop",
    "deadline",
    "busy",
    "offline",
    "unpriced",
    "unlabelled",
    "killed",
]


class _Error(RuntimeError):
    """Python lets a class gain a base later only if it doesn't derive straight from a built-in."""


class Refusal(_Error):
    """Spendfuse would not let a call go on. Trying again at once won't help."""

    is_retryable = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, vars(self)

    def copy(self) -> Self:
        """The same refusal, with no traceback, to be raised in another place."""
        twin = type(self)(*self.args)
        vars(twin).update(vars(self))
        return twin


class ConfigurationError(Refusal):
    """Spendfuse is switched on but can't guard, so no model call is sent."""


class BudgetExceeded(Refusal):
    """A rule or a `Budget` refused a call, or cut its reply short."""

    # Not a dataclass: LangGraph would store one whole in its checkpoints, reply and all.
    def __init__(
        self,
        message: str,
        cause: Cause = "exhausted",
        *,
        rule: str | None = None,
        key: Mapping[str, str] | None = None,
        measure: str | None = None,
        limit: Decimal | int | float | None = None,
        spent: Decimal | int | float | None = None,
        retry_at: datetime | None = None,
    ) -> None:
        super().__init__(message)
        self.cause = cause
        self.rule = rule
        self.key = key or {}  # the account's labels
        self.measure = measure
        self.limit = limit
        self.spent = spent
        self.retry_at = retry_at
        self.partial: Any = None  # the reply so far: an AIMessage, or a completion's text


class Killed(BudgetExceeded):
    """The kill switch stopped the call. Its reason is for operators, so not in the message."""

    def __init__(
        self,
        message: str,
        *,
        id: str = "",
        match: Mapping[str, str | list[str]] | None = None,
        reason: str = "",
        retry_at: datetime | None = None,
    ) -> None:
        super().__init__(message, "killed", retry_at=retry_at)
        self.id = id
        self.match = match or {}
        self.reason = reason
