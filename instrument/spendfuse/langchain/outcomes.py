"""Writes into a call's record how it ended, and what alerts and the audit want to know of it."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from spendfuse import faults
from spendfuse.langchain.loops import most_tool_repeats
from spendfuse.langchain.shapes import shape

if TYPE_CHECKING:
    from spendfuse.guard.calls import Call
    from spendfuse.guard.plans import Claim
    from spendfuse.guard.tickets import Ticket
    from spendfuse.langchain.places import Place
    from spendfuse.langchain.prompts import PromptSize


def note_ending(record: Call, error: BaseException | None, shaped_by: Claim | None) -> None:
    """For a call that no rule stopped."""
    if isinstance(error, Exception):
        record.outcome, record.error_type = "error", type(error).__qualname__
    elif error is not None:
        record.outcome = "cancelled"
    if shaped_by is not None:
        record.rule, record.action = shaped_by.rule.name, shaped_by.rule.action


def note_crossings(record: Call, ticket: Ticket, messages: int) -> None:
    """The thresholds of local rules that the call, or its run since the last call, has crossed."""
    between_calls, ticket.run.crossed = ticket.run.crossed, []
    sizes = {
        "input_tokens": record.usage.input_tokens if record.usage else 0,
        "output_tokens": record.usage.output_tokens if record.usage else 0,
        "messages": messages,
        "seconds": (time.time_ns() - record.started_ns) // 1_000_000,
    }
    record.crossed = [*ticket.crossed, *between_calls]
    for claim in ticket.plan.watched:
        record.crossed += claim.crossed(0, sizes.get(claim.measure, 0))


def note_shape(
    record: Call, key: bytes, prompt: PromptSize, reply: Any, place: Place, *, branch: bool
) -> None:
    try:
        record.shape = shape(
            key,
            prompt,
            reply,
            attempt=place.attempt,
            branch=branch,
            node_visits=place.visits,
            tool_repeats=most_tool_repeats(place.run),
            task=place.task or "",
        )
    except Exception:
        faults.report("describing a call for the audit")
