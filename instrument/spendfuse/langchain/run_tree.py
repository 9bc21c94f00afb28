"""Follows chains, graph nodes and tools: their places, their spans, and their loops.

It wraps the callback managers' own methods. A handler would do too, but LangChain's dispatch to
one costs more than all the work here, and on every chunk of every stream as well.
"""

from __future__ import annotations

import asyncio
import sys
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
from spendfuse.telemetry.spans import end_step
from spendfuse.wire import attributes as names

if TYPE_CHECKING:
    from spendfuse.runtime import Runtime

_MOST_RUN_NAMES = 10_000
_LANGCHAINS_OWN_NAMES = ("check_sync_or_async", "load_history", "insert_history")

# Names that were given as `run_name`. Callbacks don't tell them from a runnable's default name.
_run_names: set[str] = set()


def hook_managers(managers: ModuleType) -> None:
    for kind, step in (("chain", _chain), ("tool", _tool), ("retriever", _retriever)):
        wrap(managers.CallbackManager, f"on_{kind}_start", _starting(kind, step))
        wrap(managers.AsyncCallbackManager, f"on_{kind}_start", _astarting(kind, step))
        for prefix in ("", "Async"):
            run_manager = getattr(managers, f"{prefix}CallbackManagerFor{kind.title()}Run")
            wrap(run_manager, f"on_{kind}_end", _ending(failed=False))
            wrap(run_manager, f"on_{kind}_error", _ending(failed=True))


def hook_run_names(config_module: ModuleType) -> None:
    original = config_module.ensure_config

    def ensure_config(config: Any = None) -> Any:
        ensured = original(config)
        if "run_name" in ensured and type(name := ensured["run_name"]) is str:
            if len(_run_names) >= _MOST_RUN_NAMES:
                _run_names.clear()
            if name not in _LANGCHAINS_OWN_NAMES:
                _run_names.add(name)
        return ensured

    for name, module in list(sys.modules.items()):
        if name.startswith(("langchain", "langgraph")):
            members = getattr(module, "__dict__", {})
            if members.get("ensure_config") is original:
                members["ensure_config"] = ensure_config


def _starting(kind: str, step: Function) -> Wrapping:
    def wrapping(original: Function) -> Function:
        def start(manager: Any, *args: Any, **kwargs: Any) -> Any:
            run_manager = original(manager, *args, **kwargs)
            if stop := _start(step, get_ident(), run_manager, args, kwargs):
                # Ended properly, so that other instrumentors close their spans.
                getattr(run_manager, f"on_{kind}_error")(stop)
                raise stop
            return run_manager

        return start

    return wrapping


def _astarting(kind: str, step: Function) -> Wrapping:
    def wrapping(original: Function) -> Function:
        async def start(manager: Any, *args: Any, **kwargs: Any) -> Any:
            run_manager = await original(manager, *args, **kwargs)
            if stop := _start(step, id(asyncio.current_task()), run_manager, args, kwargs):
                await getattr(run_manager, f"on_{kind}_error")(stop)
                raise stop
            return run_manager

        return start

    return wrapping


def _ending(*, failed: bool) -> Wrapping:
    def wrapping(original: Function) -> Function:
        def end(run_manager: Any, *args: Any, **kwargs: Any) -> Any:
            if failed:
                _note_failure(run_manager)
            if "spendfuse_ending" in run_manager.__dict__:
                _end(run_manager, (args[0] if args else kwargs.get("error")) if failed else None)
            return original(run_manager, *args, **kwargs)

        return end

    return wrapping


def _start(
    step: Function,
    owner: int,
    run_manager: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> BudgetExceeded | None:
    if (program := runtime.active) is None:
        return None
    try:
        parent_id = run_manager.parent_run_id
        # LangGraph starts a node a second time for tracers that are shown other inputs.
        if parent_id is not None and kwargs.get("run_id") and recall(run_manager.run_id):
            return None
        parent = surrounding(parent_id)
        place = parent.child(owner, parent_id, run_manager.tags)
        remember(run_manager.run_id, place)
        if parent.step is None:
            reader.set(owner)
        if not parent.is_step and run_manager.metadata:
            found: dict[str, str] = {}
            read_labels(program.policy, (run_manager.metadata,), found)
            place.labels = {**place.labels, **found} if place.labels else found
        try:
            step(program, parent, place, run_manager, args, kwargs)
        finally:
            if not parent.is_step or place.span is not parent.span or place.on_end is not None:
                # A list, which LangGraph's copies of the manager share, so that it ends once.
                run_manager.spendfuse_ending = [(parent, place)]
    except BudgetExceeded as stop:
        return stop
    except Exception:
        faults.report("following a run")
    return None


def _chain(
    program: Runtime,
    parent: Place,
    place: Place,
    run_manager: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    name, metadata = kwargs.get("name") or "chain", run_manager.metadata
    if parent.in_workflow and metadata:
        task = metadata.get("langgraph_checkpoint_ns")
        if task != parent.task and name == metadata.get("langgraph_node"):
            place.task = task
            if name != "__start__":
                loops.enter_node(program, place, name, run_manager)
            return
    if parent.is_step and name in _run_names:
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


def _tool(
    program: Runtime,
    parent: Place,
    place: Place,
    run_manager: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    serialized = (args[0] if args else kwargs.get("serialized")) or {}
    name = serialized.get("name") or kwargs.get("name") or "tool"
    attributes = {"gen_ai.tool.name": name}
    if call_id := kwargs.get("tool_call_id"):
        attributes["gen_ai.tool.call.id"] = str(call_id)
    _start_span(program, place, "execute_tool", name, attributes)
    arguments = kwargs.get("inputs")
    if arguments is None:
        arguments = args[1] if len(args) > 1 else kwargs.get("input_str")
    loops.enter_tool(program, place, name, arguments, run_manager.metadata, call_id)


def _retriever(*_: object) -> None:
    """A retriever has a place, for the runs beneath it, and no span."""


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
