"""Overspends in each way of calling a model, under the instrumentors named. Prints what it saw."""

import asyncio
import json
import logging
import pkgutil
import sys
from collections import Counter

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor


class Watcher(SpanProcessor):
    def __init__(self):
        self.open = {}
        self.ended = []

    def on_start(self, span, parent_context=None):
        self.open[span.context.span_id] = f"{span.instrumentation_scope.name}: {span.name}"

    def on_end(self, span):
        del self.open[span.context.span_id]
        self.ended.append(span)


def overspending_runs(url):
    """By name, a function that makes one run of twenty calls."""
    from langchain_core.messages import HumanMessage
    from langchain_core.runnables import RunnableLambda
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph

    model = ChatOpenAI(model="gpt-4o", base_url=f"{url}/v1", api_key="none", max_retries=0)

    def invoke(question):
        for _ in range(20):
            model.invoke(question)

    def stream(question):
        for _ in range(20):
            list(model.stream(question))

    async def ainvoke(question):
        for _ in range(20):
            await model.ainvoke(question)

    async def astream(question):
        for _ in range(20):
            async for _chunk in model.astream(question):
                pass

    def answer(state):
        return {"messages": [model.invoke(state["messages"][:1])]}

    loop = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer")
    graph = loop.add_edge("answer", "answer").compile()
    return {
        "invoke": RunnableLambda(invoke).invoke,
        "stream": RunnableLambda(stream).invoke,
        "ainvoke": RunnableLambda(ainvoke).ainvoke,
        "astream": RunnableLambda(astream).ainvoke,
        "graph": lambda text, config: graph.invoke({"messages": [HumanMessage(text)]}, config),
    }


async def overspend(url):
    from spendfuse import BudgetExceeded

    stopped = []
    for name, start in overspending_runs(url).items():
        try:
            if asyncio.iscoroutine(started := start(name, {"metadata": {"tenant": name}})):
                await started
        except BudgetExceeded:
            stopped.append(name)
    return stopped


def main(url, *instrumentors):
    logging.basicConfig()
    watcher, tracing = Watcher(), TracerProvider()
    tracing.add_span_processor(watcher)
    tracing.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(tracing)
    for name in instrumentors:
        pkgutil.resolve_name(name)().instrument(tracer_provider=tracing)

    stopped = asyncio.run(overspend(url))

    costs = (span.attributes.get("spendfuse.cost.nano_usd", 0) for span in watcher.ended)
    seen = {
        "stopped": stopped,
        "nano_usd": sum(costs),
        "open_spans": list(watcher.open.values()),
        "spans_by_scope": Counter(span.instrumentation_scope.name for span in watcher.ended),
    }
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
