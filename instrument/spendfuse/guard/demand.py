"""The most that a request can be billed, as a function of its output limit."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from spendfuse.guard.calls import Amounts

UNLIMITED = 10**12
# A shorter reply is seldom of use, so a call that can't afford this many tokens is refused.
LEAST_OUTPUT_TOKENS = 256
UNKNOWN_MAX_OUTPUT_TOKENS = 128_000


class Size(Protocol):
    """A prompt's tokens."""

    @property
    def quick_bound(self) -> int: ...

    def tight_bound(self) -> int: ...

    def estimate(self) -> int: ...


class Rates(Protocol):
    """The dearest that can apply, in nano-dollars."""

    @property
    def input_nano(self) -> float: ...

    @property
    def output_nano(self) -> float: ...

    @property
    def request_nano(self) -> int: ...

    @property
    def tool_call_nano(self) -> int: ...


@dataclass(slots=True)
class Demand:
    size: Size
    rates: Callable[[int], Rates | None]  # by input tokens, for long-context prices; None: unpriced
    output_tokens: int  # of one reply: the request's own limit, else the model's
    least_output_tokens: int = 1  # the lowest limit that the provider would take
    replies: int = 1
    messages: int = 1
    unseen_input_tokens: int = 0  # an allowance for what the provider adds: search results, context
    tool_calls: int = 0  # an allowance for the provider's own tools


class Bound:
    """A demand's amounts, for one count of its input."""

    __slots__ = ("_fixed_nano", "_input_tokens", "_output_nano", "_replies", "priced")

    def __init__(self, demand: Demand, input_tokens: int) -> None:
        self._input_tokens = input_tokens = input_tokens + demand.unseen_input_tokens
        self._replies = demand.replies
        rates = demand.rates(input_tokens)
        self.priced = rates is not None
        self._fixed_nano = 0
        self._output_nano = 0.0
        if rates is not None:
            self._fixed_nano = (
                math.ceil(input_tokens * rates.input_nano)
                + rates.request_nano
                + rates.tool_call_nano * demand.tool_calls
            )
            self._output_nano = rates.output_nano * demand.replies

    def amounts(self, output_limit: int) -> Amounts:
        output_tokens = output_limit * self._replies
        return (
            self._fixed_nano + math.ceil(output_limit * self._output_nano),
            self._input_tokens + output_tokens,
            self._input_tokens,
            output_tokens,
            1,
        )

    def likely(self, output_tokens: int) -> Amounts:
        """A rough guess, from the quick bound: prose has about four bytes to a token."""
        input_tokens, all_output_tokens = self._input_tokens // 4, output_tokens * self._replies
        nano_usd = self._fixed_nano // 4 + int(output_tokens * self._output_nano)
        return (nano_usd, input_tokens + all_output_tokens, input_tokens, all_output_tokens, 1)

    def affordable(self, index: int, room: int) -> int:
        """The highest output limit whose amount fits the room; negative if none does."""
        left = room - self.amounts(0)[index]
        per_token = (self._output_nano, self._replies, 0, self._replies, 0)[index]
        if left < 0:
            return -1
        return int(left // per_token) if per_token else UNLIMITED
