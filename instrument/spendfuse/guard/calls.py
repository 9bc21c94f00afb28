"""A model call in plain terms, from before it is sent until it is settled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from spendfuse.guard.accounts import Account
from spendfuse.pricing.usage import CostSource, Usage

Operation = Literal["chat", "text_completion", "embeddings", "invoke_workflow"]
Outcome = Literal["ok", "error", "refused", "cut", "cancelled"]

# One figure for each of `BILLED_MEASURES`, in that order.
Amounts = tuple[int, int, int, int, int]


@dataclass(slots=True, eq=False)
class Call:
    operation: Operation  # invoke_workflow: a run that was stopped between its model calls
    labels: Mapping[str, str]  # with service, model and provider; shared, so never changed
    run_id: str
    trace_id: int
    span_id: int
    parent_span_id: int  # 0 for none
    started_ns: int
    # Shared by calls of the same operation and labels, for what is derived from those alone.
    memo: dict[str, Any] = field(default_factory=dict)

    output_limit: int | None = None  # the request's own

    # While a request is in flight. Accounts that only count the call hold 0.
    holds: Sequence[tuple[Account, int]] = ()
    estimate: Amounts = (0, 0, 0, 0, 0)  # what to record if the outcome is never known

    ended_ns: int = 0
    outcome: Outcome = "ok"
    requests: int = 0
    usage: Usage | None = None
    cost_nano_usd: int | None = 0  # None: unpriced
    cost_source: CostSource = "list"
    response_model: str | None = None
    response_id: str | None = None
    error_type: str | None = None
    rule: str | None = None
    action: str | None = None
    cause: str | None = None
    leases: Sequence[str] = ()  # set before `Fleet.sending`
    crossed: Sequence[str] = ()
    shape: str | None = None
