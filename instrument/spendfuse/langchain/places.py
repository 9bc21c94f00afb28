"""Where in a run something happens: its run, stage, branches, labels and budgets."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from uuid import UUID
from weakref import WeakKeyDictionary

from spendfuse.guard.scope import NO_SCOPE, Branch, Run, Scope, current, current_scope
from spendfuse.guard.tickets import Step, Ticket
from spendfuse.langchain.labels import label_text, read_labels

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from spendfuse.runtime import Runtime

Config = Mapping[str, Any]
_NO_CONFIG: Config = {}
_MOST_UNUSUAL_IDS = 4096


class AmbientConfig:
    """LangChain's variable for the running step's configuration, once LangChain has defined it.

    This module can't import it: it is loaded from the midst of LangChain's own imports.
    """

    get: Callable[[], Config | None] = staticmethod(lambda: None)

    def bind(self, variable: ContextVar[Config | None]) -> None:
        self.get = variable.get


ambient_config = AmbientConfig()


@dataclass(slots=True, eq=False)
class Place:
    """One step of a run. It refers to no run id or metadata, or it would keep itself alive."""

    run: Run
    is_step: bool = False  # False: only the run is known, and whatever starts here is its root
    step: Step | None = None
    scope: Scope = NO_SCOPE  # for a generator whose steps each get a new context
    labels: Mapping[str, str] | None = None  # of the run's root, for steps that lose its metadata
    span: Span | None = None  # the nearest
    in_workflow: bool = False  # or in an agent or a tool: a chain here needs no span of its own
    agent: str | None = None
    stage: str | None = None
    node: str | None = None
    graph_path: tuple[str, ...] = ()  # the graph nodes around it
    task: str | None = None  # LangGraph's name for this run of the innermost one
    visits: int = 0
    attempt: int = 1
    branches: tuple[Branch, ...] = ()
    on_end: Callable[[], object] | None = None  # this step's own

    def child(self, owner: int, parent_id: Any, tags: list[str] | None) -> Place:
        """A step below this one, begun by a thread or task."""
        scope = self.scope
        if current.get() is not NO_SCOPE:
            ambient = current_scope()
            if ambient.opener is None and scope.opener is not None:
                ambient = replace(scope, branches=ambient.branches, carried=ambient.carried)
            scope = ambient
        child = Place(
            self.run,
            True,
            Step(owner, self.step),
            scope,
            self.labels,
            self.span,
            self.in_workflow,
            self.agent,
            self.stage,
            self.node,
            self.graph_path,
            self.task,
            self.visits,
            self.attempt,
            self.branches,
        )
        # These tags are on the direct child only.
        for tag in tags or ():
            if type(tag) is str and tag.startswith(("map:key:", "retry:attempt:")):
                if tag[0] == "m":
                    child.branches = (*self.branches, (hash(parent_id), tag))
                elif (number := tag.rpartition(":")[2]).isdecimal():
                    child.attempt = max(self.attempt, int(number))
        return child

    def enter_stage(self, name: str) -> None:
        self.node = label_text(name)
        self.stage = self.stage or self.node


@dataclass(slots=True)
class Carried:
    """A place, taken along to where LangChain doesn't pass its configuration."""

    place: Place
    labels: Mapping[str, str]
    config: object  # the ambient one at the time; any other is newer, and knows better
    outlives_run: bool = False  # a thread, which may go on to serve other runs


@dataclass(slots=True)
class Site:
    """A place, with the labels and budgets in force there."""

    place: Place
    labels: dict[str, str]
    scope: Scope

    def ticket(self, runtime: Runtime) -> Ticket:
        """For questions and steps between calls."""
        plan = runtime.guard.plan("invoke_workflow", self.labels)
        return Ticket(plan, self.place.run, None, self.scope.budgets)


# A place lasts as long as anything holds its step's id, so a task that outlives its parent still
# finds its run, and a step that never ends leaves nothing behind.
_places: WeakKeyDictionary[Any, Place] = WeakKeyDictionary()
_unusual: dict[Any, Place] = {}  # for ids that programs pass as text


def remember(run_id: Any, place: Place) -> None:
    if type(run_id) is UUID:
        _places[run_id] = place
    else:
        if len(_unusual) >= _MOST_UNUSUAL_IDS:
            del _unusual[next(iter(_unusual))]
        _unusual[run_id] = place


def recall(run_id: Any) -> Place | None:
    return _places.get(run_id) if type(run_id) is UUID else _unusual.get(run_id)


def surrounding(parent_id: Any) -> Place:
    """The place in which a step starts. `callbacks=[...]` and threads lose its parent's id."""
    if parent_id is not None and (place := recall(parent_id)) is not None:
        return place
    if (place := _ambient()) is not None:
        return place
    run = current.get().run
    return Place(Run(time.monotonic())) if run is None else Place(run, True)


def enclosing_run() -> Run | None:
    place = _ambient()
    return place.run if place is not None and place.is_step else current.get().run


def locate(
    runtime: Runtime, config: Config | None, owner: int = 0, own_metadata: Config | None = None
) -> Site:
    """The site of a call that is given this configuration, by this thread or task."""
    config = config or _NO_CONFIG
    ambient = ambient_config.get() or _NO_CONFIG
    manager = config.get("callbacks")
    if manager is None or type(manager) is list:
        manager = ambient.get("callbacks")
    parent_id = tags = inherited = None
    if manager is not None and type(manager) is not list:
        parent_id, tags, inherited = manager.parent_run_id, manager.tags, manager.metadata
    if manager is None and ambient is _NO_CONFIG and current.get() is NO_SCOPE:
        place = Place(Run(time.monotonic()), True, Step(owner, None))  # a run of its own
    else:
        parent = surrounding(parent_id)
        place = parent.child(owner, parent_id, tags)
        if parent.is_step and (name := config.get("run_name")):
            place.enter_stage(name)
    sources = (
        config.get("metadata"),
        own_metadata,
        inherited,
        ambient.get("metadata"),
        config.get("configurable"),
        config,  # LangChain takes keys that it doesn't know for configurable ones
        ambient.get("configurable"),
    )
    return site_at(runtime, place, sources)


def site_at(runtime: Runtime, place: Place, sources: tuple[Config | None, ...]) -> Site:
    scope = place.scope
    labels = {**scope.labels}
    read_labels(runtime.policy, sources, labels)
    if place.labels:
        labels = {**place.labels, **labels}
    labels.setdefault("service", runtime.service)
    if place.stage is not None and place.node is not None:
        labels.setdefault("stage", place.stage)
        labels.setdefault("node", place.node)
    return Site(place, labels, scope)


def carrying(site: Site) -> Scope:
    """The scope for code beneath a model or retriever, to which no configuration is passed."""
    scope = site.scope
    carried = Carried(site.place, site.labels, ambient_config.get())
    return Scope(
        scope.labels, scope.budgets, scope.run, scope.branches, carried, scope.opener, scope.outer
    )


def _ambient() -> Place | None:
    config = ambient_config.get()
    carried: Carried | None = current.get().carried
    if config is not None and (carried is None or carried.config is not config):
        place = recall(getattr(config.get("callbacks"), "parent_run_id", None))
        if place is not None:
            return place
    if carried is None:
        return None
    place = carried.place
    if not place.is_step or (carried.outlives_run and place.run.ended):
        place = Place(Run(time.monotonic()))
    place.labels = {k: v for k, v in carried.labels.items() if k not in ("stage", "node")}
    return place
