"""Counts graph nodes and tool calls, and stops a run between its model calls."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from spendfuse.errors import BudgetExceeded
from spendfuse.guard.tickets import Ticket
from spendfuse.langchain.places import Place, site_at
from spendfuse.runtime import Runtime, mark_stopped

if TYPE_CHECKING:
    from spendfuse.guard.scope import Run

_NODE_MEASURES = frozenset(("node_visits", "seconds"))
_MOST_REPEATS = "most repeats"


def enter_node(program: Runtime, place: Place, name: str, run_manager: Any) -> None:
    """Raises if the node may not run."""
    metadata, run = run_manager.metadata, place.run
    place.enter_stage(name)
    path = place.graph_path = (*place.graph_path, name)
    step: tuple[object, ...] = (hash(run_manager.parent_run_id), metadata.get("langgraph_step"))
    task_path = metadata.get("langgraph_path")
    if task_path and task_path[0] == "__pregel_push":
        if task_path[-1] is True:
            step = (*step, _wave(place, path))
        place.branches = (*place.branches, (step, place.task))

    # Counted with or without a rule, for the audit.
    last_step, visits = run.counted.get(path, (None, 0))
    place.visits = visits + (step != last_step)
    run.counted[path] = step, place.visits

    guard = program.guard
    if (
        run.latch is not None
        or guard.kills
        or place.scope.budgets
        or not _NODE_MEASURES.isdisjoint(program.policy.measures)
    ):
        ticket = _ticket(program, place, metadata)
        with recording_stops(program, ticket):
            guard.step(ticket)
            guard.count(ticket, "node_visits", name, path, step)


def enter_tool(
    program: Runtime,
    place: Place,
    name: str,
    arguments: object,
    metadata: Mapping[str, Any],
    call_id: str | None,
) -> None:
    """Raises if the tool may not run: for one that no model's reply asked for by name."""
    counted, subject = place.run.counted, ("ran", name, _fingerprint(arguments))
    repeats = counted[subject] = counted.get(subject, 0) + 1
    counted["ran", name] = True
    counted[_MOST_REPEATS] = max(repeats, counted.get(_MOST_REPEATS, 0))
    if place.scope.budgets or "tool_repeats" in program.policy.measures:
        ticket = _ticket(program, place, metadata)
        with recording_stops(program, ticket):
            # A middleware's retries of one tool call are one run of it.
            program.guard.count(ticket, "tool_repeats", name, subject, call_id or object())


def count_requested_tools(
    program: Runtime, ticket: Ticket, reply: Any, prompt: Sequence[Any]
) -> None:
    """Raises at the reply that asks for one repeat too many.

    Stopping the tool itself would leave an unanswered tool call in the graph's checkpoint.
    """
    for tool_call in _tool_calls(reply):
        name = tool_call["name"]
        subject = ("asked", name, _fingerprint(tool_call["args"]))
        counted = ticket.run.counted
        # Structured output is a tool call too, but one that nothing runs. So an ask counts only
        # once such a tool has run, or been answered in this conversation; then the first does too.
        unproven = counted.setdefault(subject, [])
        unproven.append(object())
        if ("ran", name) in counted or any(
            earlier["name"] == name for message in prompt for earlier in _tool_calls(message)
        ):
            while unproven:
                program.guard.count(ticket, "tool_repeats", name, subject, unproven.pop())


def _tool_calls(message: Any) -> Sequence[Mapping[str, Any]]:
    return vars(message).get("tool_calls") or ()


def most_tool_repeats(run: Run) -> int:
    repeats: int = run.counted.get(_MOST_REPEATS, 0)
    return repeats


@contextmanager
def recording_stops(program: Runtime, ticket: Ticket) -> Iterator[None]:
    """Report a stop between calls, unless the call that latched the run has reported it."""
    latched = ticket.run.latch is not None or any(budget.latch for budget in ticket.budgets)
    try:
        yield
    except BudgetExceeded as stop:
        if not latched:
            call = program.new_call(ticket.plan, ticket.run)
            mark_stopped(call, stop, sent=False)
            program.report(call, None, ticket.budgets)
        raise


def _wave(place: Place, path: tuple[str, ...]) -> int:
    """The functional API runs every task in one step. Those that overlap stand for one here."""
    waves = place.run.counted.setdefault(("waves", path), [0, set()])
    running = waves[1]
    waves[0] += not running
    running.add(place.task)
    place.on_end = functools.partial(running.discard, place.task)
    number: int = waves[0]
    return number


def _ticket(program: Runtime, place: Place, metadata: Mapping[str, Any]) -> Ticket:
    # Labels from `configurable` show only on model calls, so the run remembers them.
    site = site_at(program, place, (metadata,))
    for label, value in place.run.labels.items():
        if label not in ("stage", "node"):
            site.labels.setdefault(label, value)
    return site.ticket(program)


def _fingerprint(arguments: object) -> Hashable:
    """Equal for equal arguments, in any order of keys. A hash, so that no text is kept."""
    if isinstance(arguments, dict):
        return hash(frozenset((key, _fingerprint(value)) for key, value in arguments.items()))
    if isinstance(arguments, list | tuple):
        return hash(tuple(map(_fingerprint, arguments)))
    return hash(repr(arguments))
