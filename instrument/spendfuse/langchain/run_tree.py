"""Follows chains, graph nodes and tools: their places, their spans, and their loops.

It wraps the callback managers' own methods. A handler would do too, but LangChain's dispatch to
one costs more than all the work here, and on every chunk of every stream as well.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from types import ModuleType
from typing import TYPE_CHECKING, Any

from spendfuse import faults, runtime
from spendfuse.errors import BudgetExceeded
from spendfuse.guard.tickets import reader
from spendfuse.langchain import loops
from spendfuse.langchain.labels import read_labels
from spendfuse.langchain.patching import Function, Wrapping, wrap
from spendfuse.langchain.places import Place, recall, remember, surrounding
from spendfuse.langchain.run_names import given_name
from spendfuse.telemetry.spans import end_step
from spendfuse.wire import attributes as names

if TYPE_CHECKING:
    from spendfuse.runtime import Runtime


@dataclass(slots=True)
class _Start:
    """What a callback manager was told of a step."""

    owner: int  # the thread or task
    given_name: object
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    run_manager: Any  # last, since the manager's own work comes before it

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)


_Enter = Callable[["Runtime", Place, Place, _Start], None]


def hook_managers(managers: ModuleType) -> None:
    for kind, enter in (("chain", _chain), ("tool", _tool), ("retriever", None)):
        wrap(managers.CallbackManager, f"on_{kind}_start", _starting(kind, enter))
        wrap(managers.AsyncCallbackManager, f"on_{kind}_start", _astarting(kind, enter))
        for prefix in ("", "Async"):
            run_manager = getattr(managers, f"{prefix}CallbackManagerFor{kind.title()}Run")
            wrap(run_manager, f"on_{kind}_end", _ending(failed=False))
            wrap(run_manager, f"on_{kind}_error", _ending(failed=True))


def _starting(kind: str, enter: _Enter | None) -> Wrapping:
    def wrapping(original: Function) -> Function:
        def on_start(manager: Any, /, *args: Any, **kwargs: Any) -> Any:
            start = _Start(
                get_ident(), given_name(), args, kwargs, original(manager, *args, **kwargs)
            )
            if stop := _follow(start, enter):
                # Ended properly, so that other instrumentors close their spans.
                getattr(start.run_manager, f"on_{kind}_error")(stop)
                raise stop
            return start.run_manager

        return on_start

    return wrapping


def _astarting(kind: str, enter: _Enter | None) -> Wrapping:
    def wrapping(original: Function) -> Function:
        async def on_start(manager: Any, /, *args: Any, **kwargs: Any) -> Any:
            task = id(asyncio.current_task())
            start = _Start(
                task, given_name(), args, kwargs, await original(manager, *args, **kwargs)
            )
            if stop := _follow(start, enter):
                await getattr(start.run_manager, f"on_{kind}_error")(stop)
                raise stop
            return start.run_manager

        return on_start

    return wrapping


def _ending(*, failed: bool) -> Wrapping:
    def wrapping(original: Function) -> Function:
        def on_end(run_manager: Any, /, *args: Any, **kwargs: Any) -> Any:
            if failed:
                _note_failure(run_manager)
            if "spendfuse_ending" in run_manager.__dict__:
                _end(run_manager, (args[0] if args else kwargs.get("error")) if failed else None)
            return original(run_manager, *args, **kwargs)

        return on_end

    return wrapping


def _follow(start: _Start, enter: _Enter | None) -> BudgetExceeded | None:
    """Give the step its place. Returns the refusal, if it may not run."""
    if (program := runtime.active) is None:
        return None
    try:
        run_manager = start.run_manager
        parent_id = run_manager.parent_run_id
        # LangGraph starts a node a second time for tracers that are shown other inputs.
        if parent_id is not None and start.kwargs.get("run_id") and recall(run_manager.run_id):
            return None
        parent = surrounding(parent_id)
        place = parent.child(start.owner, parent_id, run_manager.tags)
        remember(run_manager.run_id, place)
        if parent.step is None:
            reader.set(start.owner)
        if not parent.is_step and run_manager.metadata:
            found: dict[str, str] = {}
            read_labels(program.policy, (run_manager.metadata,), found)
            place.labels = {**place.labels, **found} if place.labels else found
        try:
            if enter is not None:
                enter(program, parent, place, start)
        finally:
            if not parent.is_step or place.span is not parent.span or place.on_end is not None:
                # A list, which LangGraph's copies of the manager share, so that it ends once.
                run_manager.spendfuse_ending = [(parent, place)]
    except BudgetExceeded as stop:
        return stop
    except Exception:
        faults.report("following a run")
    return None


def _chain(program: Runtime, parent: Place, place: Place, start: _Start) -> None:
    name, metadata = start.kwargs.get("name") or "chain", start.run_manager.metadata
    if parent.in_workflow and metadata:
        task = metadata.get("langgraph_checkpoint_ns")
        if task != parent.task and name == metadata.get("langgraph_node"):
            place.task = task
            if name != "__start__":
                loops.enter_node(program, place, name, start.run_manager)
            return
    if parent.is_step and name == start.given_name:
        place.enter_stage(name)

    if metadata and metadata.get("ls_integration") == "langchain_create_agent":
        place.agent = metadata.get("lc_agent_name") or ""
    elif name == "AgentExecutor":
        place.agent = name
    if place.agent != parent.agent:
        name = place.agent or name
        _start_span(program, place, "invoke_agent", name, {"gen_ai.agent.name": name})
    elif not parent.in_workflow:
        _start_span(program, place, "invoke_workflow", name, {"gen_ai.workflow.name": name})


def _tool(program: Runtime, parent: Place, place: Place, start: _Start) -> None:
    name = (start.argument(0, "serialized") or {}).get("name") or start.kwargs.get("name") or "tool"
    attributes = {"gen_ai.tool.name": name}
    if call_id := start.kwargs.get("tool_call_id"):
        attributes["gen_ai.tool.call.id"] = str(call_id)
    _start_span(program, place, "execute_tool", name, attributes)
    arguments = start.kwargs.get("inputs")
    if arguments is None:
        arguments = start.argument(1, "input_str")
    loops.enter_tool(program, place, name, arguments, start.run_manager.metadata, call_id)


def _start_span(
    program: Runtime, place: Place, operation: str, name: str, attributes: dict[str, Any]
) -> None:
    attributes[names.RUN_ID] = place.run.id
    place.in_workflow = True
    place.span = program.spans.start_step(operation, name, place.span, attributes)


@faults.contained("noting a failed step")
def _note_failure(run_manager: Any) -> None:
    place = recall(run_manager.run_id)
    if runtime.active is not None and place is not None and place.step is not None:
        place.step.failed = True
        watchdog = runtime.active.guard.watchdog
        watchdog.outside_collection(watchdog.look_for_orphans)


@faults.contained("ending a step")
def _end(run_manager: Any, error: BaseException | None) -> None:
    while run_manager.spendfuse_ending:
        parent, place = run_manager.spendfuse_ending.pop()
        if not parent.is_step:
            place.run.ended = True
        if place.on_end is not None:
            place.on_end()
        if place.span is not None and place.span is not parent.span:
            end_step(place.span, error if error is not None and _is_failure(error) else None)


def _is_failure(error: BaseException) -> bool:
    """A graph that pauses or hands over, and a stream that is left early, have not failed."""
    return not isinstance(error, GeneratorExit) and not any(
        kind.__name__ == "GraphBubbleUp" for kind in type(error).__mro__
    )
