"""Hook C: wraps the methods in which a model or embeddings class really calls its provider."""

from __future__ import annotations

import asyncio
import inspect
import weakref
from collections.abc import Collection
from types import ModuleType
from typing import Any

from spendfuse import faults, runtime
from spendfuse.langchain import streams
from spendfuse.langchain.batches import hook_completion_batches
from spendfuse.langchain.calls import ModelCall, inside
from spendfuse.langchain.descriptions import description_of
from spendfuse.langchain.patching import Function, for_subclasses, wrap
from spendfuse.langchain.places import locate
from spendfuse.langchain.replies import Reply
from spendfuse.langchain.requests import deferred, hook_entries, pending
from spendfuse.langchain.shaping import Request


def hook_chat_models(module: ModuleType) -> None:
    _hook_models(module.BaseChatModel)


def hook_completion_models(module: ModuleType) -> None:
    _hook_models(module.BaseLLM)
    hook_completion_batches(module.BaseLLM)


def _hook_models(base: Any) -> None:
    def hook(model: Any) -> None:
        wrap(model, "_generate", _plain)
        wrap(model, "_agenerate", _aplain)
        # The default only raises, and LangChain asks whether it is overridden.
        if model._stream is not base._stream:
            wrap(model, "_stream", _stream)
        wrap(model, "_astream", _astream)
        if model._stream is not base._stream or model._astream is not base._astream:
            # LangChain then builds its event streams from the chunks, which we can count.
            for native in ("_stream_chat_model_events", "_astream_chat_model_events"):
                if getattr(model, native, None) is not None:
                    setattr(model, native, None)

    hook_entries(base)
    hook(base)  # first, so that subclasses inherit its wrapped defaults and keep their MRO
    for_subclasses(base, hook)


def hook_embeddings(module: ModuleType) -> None:
    def hook(embeddings: type) -> None:
        for name in ("embed_documents", "embed_query"):
            wrap(embeddings, name, _plain)
            wrap(embeddings, f"a{name}", _aplain)

    hook(module.Embeddings)
    for_subclasses(module.Embeddings, hook)


@faults.contained("describing a call")
def _open(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelCall | None:
    """None where there is nothing to guard. Raises if no rules can be had."""
    program, outer = runtime.active, inside.get()
    if program is None or not args:
        return None
    is_beneath = outer is not None and not outer.ended
    reentry = False
    if outer is not None and is_beneath and (outer.model is model or outer.asked_model is model):
        if outer.covers_reentry():
            return None
        reentry, model, kwargs = True, outer.asked_model, outer.as_asked(kwargs)
    if not program.ready:
        program.wait_until_ready()
    request = pending.get()
    if request is None or request.model is not model:
        request = deferred.get(id(model)) or Request(
            program, locate(program, None), model, args[0], kwargs
        )
    request.calls += 1
    description = description_of(model, kwargs, program.policy.book)
    is_embeddings = description.operation == "embeddings"
    if (
        outer is not None
        and is_beneath
        and is_embeddings == (outer.record.operation == "embeddings")
    ):
        outer.pass_on()
    prompt = args[0]
    if is_embeddings and not isinstance(prompt, str | list):
        prompt = (
            list(prompt) if isinstance(prompt, Collection) else [""]
        )  # an iterator is the model's
    if is_embeddings and not prompt:
        return None
    return ModelCall(request, description, model, prompt, kwargs, reentry)


def _positional(original: Function, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The prompt, taken out of the arguments that were passed by name."""
    names = list(inspect.signature(original).parameters)[1:2]
    return tuple(kwargs.pop(name) for name in names if name in kwargs)


def _plain(original: Function) -> Function:
    def send(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        args = args or _positional(original, kwargs)
        call = _open(model, args, kwargs)
        if call is None:
            return original(model, *args, **kwargs)
        call.admit()
        while True:
            try:
                with call:
                    result = original(call.model, *args, **call.kwargs)
                break
            except BaseException as error:
                if not call.drop_limit(error):
                    call.failed(Reply(), error)
                    raise
        call.succeeded(Reply(result))
        return result

    return send


def _aplain(original: Function) -> Function:
    async def send(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (program := runtime.active) is not None and not program.ready:
            await program.await_ready()
        args = args or _positional(original, kwargs)
        call = _open(model, args, kwargs)
        if call is None:
            return await original(model, *args, **kwargs)
        await call.aadmit()
        while True:
            try:
                call.interruption.task = asyncio.current_task()
                with call:
                    result = await original(call.model, *args, **call.kwargs)
                break
            except BaseException as error:
                if not call.drop_limit(error):
                    call.failed(Reply(), error)
                    raise
        call.succeeded(Reply(result))
        return result

    return send


def _stream(original: Function) -> Function:
    return _relaying(original, streams.relay)


def _astream(original: Function) -> Function:
    return _relaying(original, streams.arelay)


def _relaying(original: Function, relay: Function) -> Function:
    def stream(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        args = args or _positional(original, kwargs)
        call = _open(model, args, kwargs)
        if call is None:
            return original(model, *args, **kwargs)
        chunks = relay(call, original, args)
        call.request.stream = weakref.ref(chunks)
        return chunks

    return stream
