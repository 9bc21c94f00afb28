"""A LangGraph job that runs out of budget, is parked at its checkpoint, and goes on at `retry_at`.
No step is paid for twice. It waits for the next minute to begin.

    SPENDFUSE_RULES=examples/parked_run.yaml python examples/parked_run.py
"""

import operator
import time
from datetime import datetime
from typing import Annotated, TypedDict

import wordy_provider
from langchain_core.language_models import BaseChatModel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph

import spendfuse

HEADINGS = ["Market", "Rivals", "Prices", "Risks"]


class Study(TypedDict):
    sections: Annotated[list[str], operator.add]


def build_graph(llm: BaseChatModel):
    def write(study: Study):
        heading = HEADINGS[len(study["sections"])]
        # A call with a limit of up to 256 tokens is sent whole or not at all. A longer reply
        # may be cut where the money ends, and then be written again after the wait.
        text = llm.invoke(f"Write the section {heading} of a study on shoes.", max_tokens=200).text
        print(f"wrote {heading}", flush=True)
        return {"sections": [text]}

    def next_step(study: Study):
        return END if len(study["sections"]) == len(HEADINGS) else "write"

    graph = StateGraph(Study).add_node(write)
    graph.add_edge(START, "write")
    graph.add_conditional_edges("write", next_step)
    # With a checkpointer on a database, any worker can resume the job.
    return graph.compile(checkpointer=InMemorySaver())


def advance(graph, job: dict, start: Study | None = None) -> datetime | None:
    """Start the job, or with no `start` resume it. Returns when to try again, or None if done."""
    try:
        graph.invoke(start, job)
    except spendfuse.BudgetExceeded as stop:
        if stop.retry_at is None:
            raise  # a loop, a call that is too large, a kill with no end: time won't mend it
        print(f"parked: {stop}", flush=True)
        return stop.retry_at
    return None


def main():
    graph = build_graph(wordy_provider.chat_model())
    job = {"configurable": {"thread_id": "study-1"}}
    retry_at = advance(graph, job, {"sections": []})
    while retry_at is not None:
        # A real service hands this to its task queue: resume.apply_async(..., eta=retry_at).
        time.sleep(max(0, retry_at.timestamp() - time.time()))
        retry_at = advance(graph, job)
    print(f"done: {len(graph.get_state(job).values['sections'])} sections")


if __name__ == "__main__":
    main()
