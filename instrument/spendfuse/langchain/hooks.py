"""Every hook into LangChain, in one table. Each is installed when its module is imported."""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from spendfuse import faults, runtime
from spendfuse.providers import hooks as provider_hooks


class Hook(NamedTuple):
    module: str
    needs: tuple[str, ...]  # attributes of that module
    installer: str  # a module of this package, and its function; it is given the hooked module
    purpose: str
    essential: bool = False  # without it a cap can't hold, so no call is let through

    def problem(self, module: ModuleType) -> str | None:
        for attribute in self.needs:
            try:
                operator.attrgetter(attribute)(module)
            except AttributeError:
                return f"{self.module}.{attribute} is missing from this version"
        return None


def _methods(owner: str, names: str) -> tuple[str, ...]:
    return tuple(f"{owner}.{name}" for name in names.split())


_MODEL_METHODS = (
    "invoke ainvoke generate agenerate stream astream _generate _agenerate _stream _astream"
)

HOOKS = (
    Hook(
        "langchain_core.runnables.base",
        _methods("Runnable", "batch abatch batch_as_completed abatch_as_completed"),
        "batches.hook_batches",
        "counting the items of a batch as branches",
    ),
    Hook(
        "langchain_core.callbacks.manager",
        _methods("CallbackManager", "on_chain_start on_tool_start on_retriever_start"),
        "run_tree.hook_managers",
        "following runs",
        essential=True,
    ),
    *(
        Hook(module, ("ensure_config",), "run_names.hook_run_names", "stages named by run_name")
        for module in ("langchain_core.runnables.config", "langgraph._internal._config")
    ),
    Hook(
        "langchain_core.runnables.config",
        ("var_child_runnable_config", "ContextThreadPoolExecutor"),
        "threads.hook_threads",
        "following runs into threads",
        essential=True,
    ),
    *(
        Hook(
            module,
            ("_set_config_context",),
            "current_span.hook_step_contexts",
            "putting the program's own spans beneath ours",
        )
        for module in ("langchain_core.runnables.config", "langgraph._internal._runnable")
    ),
    Hook(
        "multiprocessing.pool",
        _methods("ThreadPool", "apply_async _map_async imap imap_unordered"),
        "threads.hook_thread_pool",
        "following runs into multiprocessing's thread pools",
    ),
    Hook(
        "langchain_core.language_models.chat_models",
        _methods("BaseChatModel", _MODEL_METHODS),
        "sending.hook_chat_models",
        "guarding chat models",
        essential=True,
    ),
    Hook(
        "langchain_core.language_models.llms",
        _methods("BaseLLM", _MODEL_METHODS),
        "sending.hook_completion_models",
        "guarding completion models",
        essential=True,
    ),
    Hook(
        "langchain_core.embeddings.embeddings",
        _methods("Embeddings", "embed_documents embed_query aembed_documents aembed_query"),
        "sending.hook_embeddings",
        "guarding embeddings",
        essential=True,
    ),
    Hook(
        "langchain_core.retrievers",
        _methods("BaseRetriever", "invoke ainvoke"),
        "retrievers.hook_retrievers",
        "limiting retrieved_tokens",
    ),
    Hook(
        "langchain_core.runnables.retry",
        ("RunnableRetry._kwargs_retrying",),
        "retries.hook_with_retry",
        "keeping with_retry from retrying a refusal",
    ),
    Hook(
        "langchain_core.exceptions",
        (),
        "retries.hook_model_errors",
        "keeping retry middleware from retrying a refusal",
    ),
)

_failures: dict[Hook, str] = {}


@functools.cache
def install() -> None:
    provider_hooks.install()
    for hook in HOOKS:
        wrapt.register_post_import_hook(functools.partial(_install, hook), hook.module)


def check_hooks() -> list[tuple[str, str, str | None]]:
    """Each hook's module, its purpose, and what keeps it from working, if anything does."""
    checked = []
    for hook in HOOKS:
        try:
            problem = hook.problem(importlib.import_module(hook.module))
        except ImportError:
            if hook.module.startswith("langgraph"):
                continue  # not every program has it
            problem = f"{hook.module} can't be imported"
        checked.append((hook.module, hook.purpose, problem or _failures.get(hook)))
    return checked


def _install(hook: Hook, module: ModuleType) -> None:
    problem = hook.problem(module)
    if problem is None:
        try:
            name, function = hook.installer.split(".")
            installer: Callable[[ModuleType], None] = getattr(
                importlib.import_module(f"spendfuse.langchain.{name}"), function
            )
            installer(module)
            return
        except Exception as error:
            faults.report("hooking LangChain")
            problem = f"{hook.module} could not be hooked ({type(error).__name__})"
    _failures[hook] = problem
    message = f"{problem}, which is needed for {hook.purpose}. Upgrade Spendfuse"
    program = runtime.active
    if hook.essential and program is not None and program.must_guard:
        program.fail(f"{message}.")
        _refuse_from_callbacks()
    else:
        faults.say_error(f"{message}; until then, that doesn't work.")


@functools.cache
def _refuse_from_callbacks() -> None:
    """The last resort, through LangChain's public interface alone."""

    def register(context: Any) -> None:
        from langchain_core.callbacks import BaseCallbackHandler

        class Refuser(BaseCallbackHandler):
            raise_error = run_inline = True

            def on_llm_start(self, *_: Any, **__: Any) -> None:
                if runtime.active is not None and runtime.active.error is not None:
                    raise runtime.active.error.copy()

            on_chat_model_start = on_llm_start

        # As the default, it reaches every thread.
        refuser = Refuser()
        context.register_configure_hook(ContextVar("spendfuse_refuser", default=refuser), True)

    wrapt.register_post_import_hook(register, "langchain_core.tracers.context")
