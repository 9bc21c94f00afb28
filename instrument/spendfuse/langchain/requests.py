"""Hook B, above LangChain's cache: finds a call's site, and shapes the call."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from threading import get_ident
from typing import Any

from spendfuse import faults, runtime
from spendfuse.guard.scope import release
from spendfuse.guard.tickets import reader
from spendfuse.guard.waiting import aadmit, admit
from spendfuse.langchain.patching import Function, wrap
from spendfuse.langchain.places import Config, locate
from spendfuse.langchain.shaping import Request

_END: Any = object()

pending: ContextVar[Request | None] = ContextVar("spendfuse_request", default=None)
# By the id of a model copy: event streams start long after their hook has returned.
deferred: dict[int, Request] = {}


def hook_entries(base: type) -> None:
    wrap(base, "invoke", _invoke)
    wrap(base, "ainvoke", _ainvoke)
    wrap(base, "generate", _generate)
    wrap(base, "agenerate", _agenerate)
    wrap(base, "stream", _stream)
    wrap(base, "astream", _astream)
    if hasattr(base, "_chat_model_stream_v3"):
        wrap(base, "stream_events", _event_stream)
        wrap(base, "astream_events", _aevent_stream)


def open_request(
    model: Any, prompt: Any, config: Config | None, kwargs: dict[str, Any], many: bool = False
) -> Request | None:
    """None if there is nothing to do, or if a bug of ours is in the way. Raises refusals."""
    program = runtime.active
    if program is None or _is_open(model):
        return None
    if not program.ready:
        program.wait_until_ready()
    request = _locate(program, model, prompt, config, kwargs, get_ident())
    if request is not None and program.policy.reshapes:
        if question := request.stale_downgrades():
            admit(program.guard, question)
        request.shape(many)
    return request


async def aopen_request(
    model: Any, prompt: Any, config: Config | None, kwargs: dict[str, Any], many: bool = False
) -> Request | None:
    program = runtime.active
    if program is None or _is_open(model):
        return None
    if not program.ready:
        await program.await_ready()
    request = _locate(program, model, prompt, config, kwargs, id(asyncio.current_task()))
    if request is not None and program.policy.reshapes:
        if question := request.stale_downgrades():
            await aadmit(program.guard, question)
        request.shape(many)
    return request


def _is_open(model: Any) -> bool:
    """`invoke` calls `generate`, and `stream` may call `invoke`: they are one request."""
    request = pending.get()
    return request is not None and request.model is model and not request.calls


def _locate(
    program: runtime.Runtime,
    model: Any,
    prompt: Any,
    config: Config | None,
    kwargs: dict[str, Any],
    owner: int,
) -> Request | None:
    try:
        site = locate(program, config, owner, getattr(model, "__dict__", {}).get("metadata"))
        return Request(program, site, model, prompt, kwargs)
    except Exception:
        faults.report("labelling a call")
        return None


def _invoke(original: Function) -> Function:
    def invoke(model: Any, /, input: Any, config: Any = None, **kwargs: Any) -> Any:
        request = open_request(model, input, config, kwargs)
        if request is None:
            return original(model, input, config, **kwargs)
        token = pending.set(request)
        try:
            reply = original(request.model, request.prompt, config, **request.kwargs)
        except BaseException:
            _close_stream(request)
            raise
        finally:
            pending.reset(token)
        if not request.calls:
            request.report_unsent(1)
        return reply

    return invoke


def _ainvoke(original: Function) -> Function:
    async def ainvoke(model: Any, /, input: Any, config: Any = None, **kwargs: Any) -> Any:
        request = await aopen_request(model, input, config, kwargs)
        if request is None:
            return await original(model, input, config, **kwargs)
        token = pending.set(request)
        try:
            reply = await original(request.model, request.prompt, config, **request.kwargs)
        except BaseException:
            await _aclose_stream(request)
            raise
        finally:
            release(token)
        if not request.calls:
            request.report_unsent(1)
        return reply

    return ainvoke


def _generate_config(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    config = {key: kwargs.get(key) for key in ("callbacks", "metadata", "run_name")}
    if len(args) > 2:
        config["callbacks"] = args[2]
    # A completion model's `batch` passes one of each for every prompt.
    return {
        key: value[0] if type(value) is list and value else value for key, value in config.items()
    }


def _prompts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    named = [kwargs.pop(name) for name in ("messages", "prompts") if name in kwargs]
    return (*named, *args)


def _generate(original: Function) -> Function:
    def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_open(model) or not (args := _prompts(args, kwargs)):
            return original(model, *args, **kwargs)
        request = open_request(model, args[0], _generate_config(args, kwargs), kwargs, many=True)
        if request is None:
            return original(model, *args, **kwargs)
        token = pending.set(request)
        try:
            result = original(request.model, request.prompt, *args[1:], **request.kwargs)
        finally:
            pending.reset(token)
        request.report_unsent(len(args[0]))
        return result

    return generate


def _agenerate(original: Function) -> Function:
    async def agenerate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_open(model) or not (args := _prompts(args, kwargs)):
            return await original(model, *args, **kwargs)
        config = _generate_config(args, kwargs)
        request = await aopen_request(model, args[0], config, kwargs, many=True)
        if request is None:
            return await original(model, *args, **kwargs)
        token = pending.set(request)
        try:
            result = await original(request.model, request.prompt, *args[1:], **request.kwargs)
        finally:
            release(token)
        request.report_unsent(len(args[0]))
        return result

    return agenerate


def _stream(original: Function) -> Function:
    def stream(model: Any, /, input: Any, config: Any = None, **kwargs: Any) -> Iterator[Any]:
        request = open_request(model, input, config, kwargs)
        if request is None:
            yield from original(model, input, config, **kwargs)
            return
        chunks = original(request.model, request.prompt, config, **request.kwargs)
        try:
            # Only until the first chunk: after that the variable would be the reader's.
            token = pending.set(request)
            try:
                first = next(chunks, _END)
            finally:
                pending.reset(token)
            if not request.calls:
                request.report_unsent(1)
            if first is not _END:
                yield first
                yield from chunks
        finally:
            _close_stream(request)
            if close := getattr(chunks, "close", None):
                close()

    return stream


def _astream(original: Function) -> Function:
    async def astream(
        model: Any, /, input: Any, config: Any = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        request = await aopen_request(model, input, config, kwargs)
        if request is not None:
            model, input, kwargs = request.model, request.prompt, request.kwargs
            reader.set(id(asyncio.current_task()))
        chunks = original(model, input, config, **kwargs)
        try:
            token = pending.set(request or pending.get())
            try:
                first = await anext(chunks, _END)
            finally:
                release(token)
            if request is not None and not request.calls:
                request.report_unsent(1)
            if first is not _END:
                yield first
                async for chunk in chunks:
                    yield chunk
        finally:
            if request is not None:
                await _aclose_stream(request)
            if aclose := getattr(chunks, "aclose", None):
                await aclose()

    return astream


def _event_stream(original: Function) -> Function:
    def event_stream(model: Any, /, input: Any, config: Any = None, **kwargs: Any) -> Any:
        if kwargs.get("version") == "v3" and (
            request := open_request(model, input, config, kwargs)
        ):
            model, input, kwargs = _defer(request), request.prompt, request.kwargs
        return original(model, input, config, **kwargs)

    return event_stream


def _aevent_stream(original: Function) -> Function:
    async def start(model: Any, input: Any, config: Any, kwargs: dict[str, Any]) -> Any:
        if request := await aopen_request(model, input, config, kwargs):
            model, input, kwargs = _defer(request), request.prompt, request.kwargs
        return await original(model, input, config, **kwargs)

    def event_stream(model: Any, /, input: Any, config: Any = None, **kwargs: Any) -> Any:
        if kwargs.get("version") == "v3":
            return start(model, input, config, kwargs)
        return original(model, input, config, **kwargs)  # the older ones go through `astream`

    return event_stream


def _defer(request: Request) -> Any:
    model = request.model.model_copy()
    # A twin with the same state: only its identity is new.
    for state in ("__dict__", "__pydantic_private__"):
        object.__setattr__(model, state, getattr(request.model, state))
    deferred[id(model)] = request
    weakref.finalize(model, deferred.pop, id(model), None).atexit = False
    return model


def _close_stream(request: Request) -> None:
    """LangChain leaves the model's stream to the garbage collector, and it bills until then."""
    if request.stream is not None and (stream := request.stream()) is not None:
        stream.close()


async def _aclose_stream(request: Request) -> None:
    stream = request.stream() if request.stream is not None else None
    if stream is not None and not getattr(stream, "ag_running", True):
        await stream.aclose()
