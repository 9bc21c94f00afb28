"""Limits what a retriever returns, and keeps its embedding calls in its run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from spendfuse import faults, runtime
from spendfuse.guard import refusals
from spendfuse.guard.scope import current, release
from spendfuse.langchain.loops import recording_stops
from spendfuse.langchain.patching import Function, for_subclasses, wrap
from spendfuse.langchain.places import Site, carrying, locate
from spendfuse.langchain.trimming import documents_tokens, trim_documents

# A reranker or an ensemble needs all that its inner retrievers find: only the outer is limited.
_inside: ContextVar[bool] = ContextVar("spendfuse_retriever", default=False)


def hook_retrievers(module: ModuleType) -> None:
    _hook(module.BaseRetriever)
    for_subclasses(module.BaseRetriever, _hook)


def _hook(retriever: type) -> None:
    wrap(retriever, "invoke", _invoke)
    wrap(retriever, "ainvoke", _ainvoke)


def _invoke(original: Function) -> Function:
    def invoke(retriever: Any, /, input: Any, config: Any = None, **kwargs: Any) -> Any:
        site = _locate(config)
        if site is None:
            return original(retriever, input, config, **kwargs)
        with _retrieving_at(site):
            documents = original(retriever, input, config, **kwargs)
        kept = _limit(site, documents)
        return documents if kept is None else kept

    return invoke


def _ainvoke(original: Function) -> Function:
    async def ainvoke(retriever: Any, /, input: Any, config: Any = None, **kwargs: Any) -> Any:
        site = _locate(config)
        if site is None:
            return await original(retriever, input, config, **kwargs)
        with _retrieving_at(site):
            documents = await original(retriever, input, config, **kwargs)
        kept = _limit(site, documents)
        return documents if kept is None else kept

    return ainvoke


@contextmanager
def _retrieving_at(site: Site) -> Iterator[None]:
    tokens = _inside.set(True), current.set(carrying(site))
    try:
        yield
    finally:
        for token in tokens:
            release(token)


@faults.contained("labelling a retriever")
def _locate(config: Any) -> Site | None:
    return None if runtime.active is None or _inside.get() else locate(runtime.active, config)


@faults.contained("limiting retrieved documents")
def _limit(site: Site, documents: Any) -> Any:
    program = runtime.active
    if program is None or "retrieved_tokens" not in program.policy.measures:
        return documents
    ticket = site.ticket(program)
    for claim in ticket.plan.watched:
        if claim.measure == "retrieved_tokens":
            ticket.run.crossed += claim.crossed(0, documents_tokens(documents))
    for claim in ticket.plan.per_call.get("retrieved_tokens", ()):
        if claim.rule.action == "trim":
            documents = trim_documents(documents, claim.limit)
        elif (tokens := documents_tokens(documents)) > claim.limit:
            with recording_stops(program, ticket):
                raise refusals.too_large(claim, tokens)
    return documents
