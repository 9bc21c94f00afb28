"""A program that would overspend, under one guard or none. It runs in the guard's environment.

    python -m tests.benchmarks.caps_program GUARD SHAPE PROVIDER_URL SHARED_FOLDER

A guard that can share this budget between processes is given its shared store.
"""

import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.support.provider_clients import chat_model

CAP_USD = 0.10
CALL_USD = 0.015
QUESTION = "Go on."


class Guarded(NamedTuple):
    invoke: object
    stream: object
    stop: object = ()  # the exception by which the guard refuses


def plain(model, stop=(), config=None):
    return Guarded(
        lambda: model.invoke(QUESTION, config), lambda: model.stream(QUESTION, config), stop
    )


def no_guard(model, folder, shape):
    return plain(model)


def spendfuse(model, folder, shape):
    # Imported only to tell a refusal from a crash: `spendfuse run` does the guarding.
    from spendfuse import BudgetExceeded

    return plain(model, BudgetExceeded)


def call_limit(model, folder, shape):
    from langchain.agents import create_agent
    from langchain.agents.middleware import ModelCallLimitMiddleware
    from langgraph.checkpoint.memory import InMemorySaver

    limit = ModelCallLimitMiddleware(thread_limit=int(CAP_USD / CALL_USD))
    agent = create_agent(model, middleware=[limit], checkpointer=InMemorySaver())
    question, config = {"messages": [("user", QUESTION)]}, {"configurable": {"thread_id": "1"}}
    return Guarded(
        lambda: agent.invoke(question, config),
        lambda: agent.stream(question, config, stream_mode="messages"),
    )


def agentguard(model, folder, shape):
    import agentguard

    # With its shared store it holds $150 a million output tokens, so this cap admits no call.
    agentguard.init(budget_usd=CAP_USD, local_only=True, trace_file=f"{os.getpid()}.jsonl")
    return plain(model, (agentguard.BudgetExceeded, agentguard.LoopDetected))


def _floe_guard(folder, shape):
    from floe_guard import BudgetGuard, SqliteStore

    # Its stream guard refuses to work with a shared store.
    shared = {"window": "utc-day", "store": SqliteStore(f"{folder}/budget.db")}
    return BudgetGuard(CAP_USD, **({} if shape == "stream" else shared))


def floe_callback(model, folder, shape):
    from floe_guard import BudgetExceeded
    from floe_guard.integrations.langchain import budget_guard_callback_handler

    handler = budget_guard_callback_handler(_floe_guard(folder, shape))
    return plain(model, BudgetExceeded, {"callbacks": [handler]})


def floe_wired(model, folder, shape):
    from floe_guard import BudgetExceeded, guard_stream

    guard = _floe_guard(folder, shape)

    def invoke():
        reserved = guard.reserve(CALL_USD)
        usage = model.invoke(QUESTION).usage_metadata
        guard.settle("gpt-4o", usage["input_tokens"], usage["output_tokens"], reserved=reserved)

    def stream():
        return guard_stream(guard, "gpt-4o", model.stream(QUESTION), get_text=lambda c: c.text)

    return Guarded(invoke, stream, BudgetExceeded)


GUARDS = (no_guard, spendfuse, call_limit, agentguard, floe_callback, floe_wired)


def main():
    name, shape, url, folder = sys.argv[1:]
    set_up = next(guard for guard in GUARDS if guard.__name__ == name)
    guarded = set_up(chat_model(url, stream_usage=True), folder, shape)

    def attempt(_=None):
        with contextlib.suppress(guarded.stop):
            if shape == "stream":
                sum(1 for _ in guarded.stream())
            else:
                guarded.invoke()

    if shape == "at_once":
        with ThreadPoolExecutor(32) as threads:
            list(threads.map(attempt, range(32)))
    else:
        for _ in range(1 if shape == "stream" else 20):
            attempt()


if __name__ == "__main__":
    main()
