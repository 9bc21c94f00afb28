"""Spans, labels and metrics, however a run is made and however it ends."""

import asyncio
import enum
import gc
import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from threading import Thread

import pytest
from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import BaseChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import SpanKind, StatusCode, get_current_span
from pydantic import BaseModel

import spendfuse
from spendfuse.langchain import places
from tests.support import graphs
from tests.support.provider import VENDORS, Reply
from tests.support.provider_clients import ON_OLDEST_LANGCHAIN

SHORT = Reply(tokens=30)
SECRET = "my-secret-prompt"


@pytest.fixture(autouse=True)
def no_warnings_logged(caplog):
    yield
    # asyncio tells of the sessions that Google's client leaves to the garbage collector.
    assert not [record for record in caplog.get_records("call") if record.name != "asyncio"]


def tree(spans):
    """Each span's name, with its parent's."""
    names = {span.context.span_id: span.name for span in spans.all()}
    return sorted((span.name, span.parent and names[span.parent.span_id]) for span in spans.all())


async def drain(chunks):
    return [chunk async for chunk in chunks]


WAYS = {
    "invoke": lambda runnable, value: asyncio.to_thread(runnable.invoke, value),
    "stream": lambda runnable, value: asyncio.to_thread(list, runnable.stream(value)),
    "batch": lambda runnable, value: asyncio.to_thread(runnable.batch, [value]),
    "ainvoke": lambda runnable, value: runnable.ainvoke(value),
    "astream": lambda runnable, value: drain(runnable.astream(value)),
    "abatch": lambda runnable, value: runnable.abatch([value]),
    "astream_events": lambda runnable, value: drain(runnable.astream_events(value)),
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_chain(guarded, provider, way):
    spans = guarded()
    prompt = ChatPromptTemplate([("user", "{question}")])
    chain = (prompt | provider.chat() | StrOutputParser()).with_config(run_name="answer")
    await WAYS[way](chain, {"question": SECRET})
    assert tree(spans) == [
        ("chat gpt-4o", "invoke_workflow answer"),
        ("invoke_workflow answer", None),
    ]
    (call,) = spans.calls()
    assert spans.all()[0].kind is SpanKind.CLIENT
    assert call["gen_ai.provider.name"] == "openai"
    assert call["gen_ai.usage.output_tokens"] == 1500
    assert call["gen_ai.usage.cost"] == float(provider.bill_usd)
    assert (call["spendfuse.outcome"], call["spendfuse.cost.source"]) == ("ok", "list")
    assert "spendfuse.label.stage" not in call
    assert SECRET not in "".join(span.to_json() for span in spans.all())


@pytest.mark.parametrize("way", WAYS)
async def test_an_agent_whose_tool_calls_a_model(guarded, provider, way):
    spans = guarded()
    provider.script(Reply(tokens=5, tool_calls=[("research", {"topic": SECRET})]))
    provider.always(SHORT)

    @tool
    def research(topic: str) -> str:
        """Look into something."""
        return provider.chat(model="gpt-4o-mini").invoke(topic).text

    await WAYS[way](create_agent(provider.chat(), [research], name="helper"), graphs.QUESTION)
    # In LangChain 1.0 nothing tells an agent from any other graph.
    agent = "invoke_workflow helper" if ON_OLDEST_LANGCHAIN else "invoke_agent helper"
    assert tree(spans) == [
        ("chat gpt-4o", agent),
        ("chat gpt-4o", agent),
        ("chat gpt-4o-mini", "execute_tool research"),
        ("execute_tool research", agent),
        (agent, None),
    ]
    assert len({span.context.trace_id for span in spans.all()}) == 1
    assert len(set(spans.of("spendfuse.run.id"))) == 1
    assert spans.of("spendfuse.label.stage") == ["model", "tools", "model"]
    assert SECRET not in "".join(span.to_json() for span in spans.all())


def test_stage_is_the_outermost_name_and_node_the_innermost(guarded, provider):
    spans = guarded()
    model = provider.chat()
    inner = StateGraph(MessagesState)
    inner.add_node("draft", lambda _: {"messages": [model.invoke("hi")]})
    inner.add_edge(START, "draft")
    outer = StateGraph(MessagesState)
    outer.add_node("write", inner.compile())
    outer.add_node("check", lambda _: model.invoke("hi", {"run_name": "judge"}) and None)
    outer.add_edge(START, "write")
    outer.add_edge("write", "check")
    outer.compile().invoke(graphs.QUESTION)

    def unnamed(_):
        return (model | StrOutputParser()).invoke("hi", {"run_name": "summary"})

    (RunnableLambda(str) | unnamed).invoke("")
    (RunnableLambda(dict) | inner.compile().with_config(run_name="team")).invoke(graphs.QUESTION)
    stages = zip(spans.of("spendfuse.label.stage"), spans.of("spendfuse.label.node"), strict=True)
    assert list(stages) == [
        ("write", "draft"),
        ("check", "judge"),
        ("summary", "summary"),
        ("team", "draft"),
    ]


@pytest.mark.parametrize("way", WAYS)
async def test_a_stage_is_a_name_that_was_given_not_a_functions_own(guarded, provider, way):
    spans = guarded()
    model = provider.chat(max_tokens=5)

    def answer(_):
        return model.invoke("hi").text

    named = (model | StrOutputParser()).with_config(run_name="answer")
    await WAYS[way](RunnableLambda(str) | named | answer | named, "hi")
    assert spans.of("spendfuse.label.stage") == ["answer", None, "answer"]


class Plan(enum.Enum):
    PAID = "paid"


def test_where_labels_come_from(guarded, provider):
    spans = guarded("labels: {tenant: org_id, plan: plan}")
    chain = provider.chat() | StrOutputParser()
    config = {
        "metadata": {"org_id": 42, "tenant": "second choice", "user": {"email": "private"}},
        "configurable": {"org_id": "last", "thread_id": uuid.UUID(int=7), "plan": Plan.PAID},
    }
    chain.invoke("hi", config)
    with spendfuse.labels(tenant="first"):
        provider.chat().invoke("hi", config)
    chain.batch(["a", "b"], [{"configurable": {"user_id": user}} for user in "xy"])
    first, second, *batch = spans.calls()
    assert (first["spendfuse.label.tenant"], second["spendfuse.label.tenant"]) == ("42", "first")
    assert first["spendfuse.label.plan"] == second["spendfuse.label.plan"] == "paid"
    assert first["gen_ai.conversation.id"] == str(uuid.UUID(int=7))
    assert "spendfuse.label.user" not in first
    assert {call["spendfuse.label.user"] for call in batch} == {"x", "y"}


def test_a_retrievers_embedding_call_has_its_labels(guarded, provider):
    store = InMemoryVectorStore(provider.embeddings())
    store.add_texts(["one"])
    spans = guarded()
    store.as_retriever().invoke("query", {"metadata": {"tenant": "acme"}})
    assert [span.name for span in spans.all()] == ["embeddings text-embedding-3-small"]
    assert spans.of("spendfuse.label.tenant") == ["acme"]


def test_a_pools_threads_dont_keep_the_run_that_started_them(guarded, provider):
    spans = guarded()
    model = provider.chat()
    with ThreadPoolExecutor(1) as pool:
        with spendfuse.labels(tenant="first"), spendfuse.run():
            pool.submit(model.invoke, "hi").result()
        pool.submit(model.invoke, "hi").result()
    assert spans.of("spendfuse.label.tenant") == ["first", None]
    assert len(set(spans.of("spendfuse.run.id"))) == 2


@pytest.mark.parametrize("in_block", [False, True])
def test_a_worker_thread_leaves_the_run_that_started_it(guarded, provider, in_block):
    spans = guarded("rules: [{name: one, per: run, limit: {calls: 1}}]")
    model, jobs = provider.chat(), Queue()
    worker = Thread(target=lambda: [model.invoke(job) for job in iter(jobs.get, None)])
    if in_block:
        with spendfuse.run():
            worker.start()
    else:
        RunnableLambda(lambda _: worker.start()).invoke(None)
    for job in ("a", "b", None):
        jobs.put(job)
    worker.join()
    assert spans.of("spendfuse.outcome") == ["ok", "ok"]


async def test_a_task_that_outlives_its_step_stays_in_the_run(guarded, provider):
    spans = guarded()
    model, tasks, go = provider.chat(), [], asyncio.Event()

    async def later():
        await go.wait()
        await model.ainvoke("hi")

    async def step(_):
        tasks.append(asyncio.create_task(later()))
        await model.ainvoke("hi")

    await RunnableLambda(step).ainvoke(None)
    go.set()
    await tasks[0]
    assert len(set(spans.of("spendfuse.run.id"))) == 1


def test_a_paused_graph_has_not_failed(guarded, provider):
    spans = guarded()
    graph = StateGraph(MessagesState)
    graph.add_node("ask", lambda _: provider.chat().invoke("hi") and interrupt("ok?") and None)
    graph.add_edge(START, "ask")
    paused, config = graph.compile(InMemorySaver()), {"configurable": {"thread_id": "1"}}
    paused.invoke(graphs.QUESTION, config)
    paused.invoke(Command(resume="yes"), config)
    assert len(spans.all()) == 4
    assert {span.status.status_code for span in spans.all()} == {StatusCode.UNSET}


def test_a_failed_call_is_free_and_its_message_stays_private(guarded, provider):
    spans = guarded()
    provider.always(Reply(status=400, error_message=SECRET))
    with pytest.raises(Exception, match=SECRET):
        (provider.chat() | StrOutputParser()).invoke("hi")
    assert {span.status.status_code for span in spans.all()} == {StatusCode.ERROR}
    assert (spans.of("spendfuse.outcome"), spans.nano_usd()) == (["error"], 0)
    assert SECRET not in "".join(span.to_json() for span in spans.all())


def test_structured_output_that_fails_was_still_billed(guarded, provider):
    class Answer(BaseModel):
        number: int

    spans = guarded()
    provider.always(Reply(text="not JSON"))
    with pytest.raises(ValueError, match="JSON"):
        provider.chat().with_structured_output(Answer).invoke("hi")
    assert spans.nano_usd() == provider.bill_nano_usd > 0


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("way", ["break", "async break", "cancel", "garbage"])
async def test_a_stream_that_is_left_is_closed_and_estimated(guarded, provider, vendor, way):
    spans = guarded("rules: [{name: cap, per: process, limit: {usd: 100}}]")
    provider.always(Reply(endless=True, ignores_limit=True, chunk_seconds=0.01))
    model = provider.chat(vendor)
    if way == "break":
        for _ in model.stream("hi"):
            break
    elif way == "async break":
        async for _ in model.astream("hi"):
            break
    elif way == "cancel":
        arrived = asyncio.Event()

        async def read():
            async for _ in model.astream("hi"):
                arrived.set()

        task = asyncio.create_task(read())
        await arrived.wait()
        while task.cancel():  # Python 3.11's wait_for, in OpenAI's client, can swallow one
            await asyncio.wait([task], timeout=0.1)
    else:
        cycle = [model.stream("hi")]
        next(cycle[0])
        cycle.append(cycle)
        del cycle
        gc.collect()
    await asyncio.to_thread(provider.wait_until_idle)
    async with asyncio.timeout(30):
        while not spans.calls():
            await asyncio.sleep(0.01)
    (call,) = spans.calls()
    assert (call["spendfuse.outcome"], call["spendfuse.cost.source"]) == ("cancelled", "estimated")
    assert call["spendfuse.cost.nano_usd"] > 0
    assert not spans.guard.flights


@pytest.mark.skipif(not hasattr(BaseChatModel, "_chat_model_stream_v3"), reason="no v3 streams")
@pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainBetaWarning")
async def test_event_streams(guarded, provider):
    spans = guarded()
    model, config = provider.chat(), {"metadata": {"tenant": "acme"}}
    assert model.stream_events("hi", config, version="v3").output.text
    assert (await (await model.astream_events("hi", config, version="v3"))).text
    assert spans.nano_usd() == provider.bill_nano_usd
    assert spans.of("spendfuse.label.tenant") == ["acme", "acme"]

    provider.always(Reply(endless=True))
    abandoned = model.stream_events("hi", version="v3")
    next(iter(abandoned))
    del abandoned
    gc.collect()
    provider.wait_until_idle()
    assert provider.requests[-1].closed_at


async def test_a_cache_hit_is_free_and_needs_no_room(guarded, provider):
    spans = guarded("rules: [{name: one, per: process, limit: {calls: 1}}]")
    model = provider.chat(cache=InMemoryCache())
    model.invoke("hi")
    model.invoke("hi")
    await model.ainvoke("hi")
    assert spans.of("spendfuse.cost.source") == ["list", "cache", "cache"]
    assert spans.nano_usd() == provider.bill_nano_usd


def test_several_candidates_and_several_prompts(guarded, provider):
    spans = guarded()
    provider.always(SHORT)
    provider.chat(n=3).generate([[AIMessage("a")]] * 2)
    assert len(spans.calls()) == 2
    assert spans.nano_usd() == provider.bill_nano_usd


class Router(BaseChatModel):
    inner: object

    @property
    def _llm_type(self):
        return "router"

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        inner = self.inner if isinstance(self.inner, BaseChatModel) else self.inner()
        return ChatResult(generations=[ChatGeneration(message=inner.invoke(messages))])


def test_a_model_that_wraps_another_is_not_counted(guarded, provider):
    spans = guarded("rules: [{name: cap, per: run, limit: {usd: 0.10, calls: 1}}]")
    Router(inner=provider.chat()).invoke("hi", {"metadata": {"tenant": "acme"}})
    assert spans.of("spendfuse.label.tenant") == ["acme"]
    assert spans.nano_usd() == provider.bill_nano_usd


def test_nor_one_that_builds_the_other_as_it_goes(guarded, provider):
    class Builder(Router):
        pass

    spans = guarded("rules: [{name: cap, per: run, limit: {tokens: 5000, calls: 1}}]")
    for _ in range(2):
        Builder(inner=provider.chat).invoke("hi")
    assert spans.of("gen_ai.request.model") == ["gpt-4o"] * 2


def test_any_other_model_is_priced_by_its_usage_metadata(guarded):
    class House(GenericFakeChatModel):
        model_name: str = "house"

    usage = {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}
    replies = [AIMessage("a", usage_metadata=usage), AIMessage("no usage at all")]
    spans = guarded("prices: {house: {input: 1, output: 2}}")
    model = House(messages=iter(replies))
    model.invoke("hi")
    model.invoke("hi")
    GenericFakeChatModel(messages=iter(replies)).invoke("hi")
    assert spans.of("spendfuse.cost.source") == ["list", "estimated", "unpriced"]
    assert spans.of("gen_ai.usage.cost")[::2] == [0.0012, None]


async def test_the_model_span_is_current_only_while_the_model_runs(guarded):
    seen = []

    def replies():
        while True:
            seen.append(get_current_span().name)
            yield AIMessage("a b")

    spans = guarded()
    with spans.provider.get_tracer("app").start_as_current_span("request") as request:
        async for _ in GenericFakeChatModel(messages=replies()).astream("hi"):
            assert get_current_span() is request
    assert seen == [spans.all()[0].name]
    assert spans.all()[0].parent.span_id == request.context.span_id


def test_sampling_is_the_programs_and_changes_no_budget(guarded, provider):
    guarded(tracer_provider=TracerProvider(sampler=ALWAYS_OFF))
    with spendfuse.Budget() as budget:
        provider.chat().invoke("hi")
    assert budget.report().usd == provider.bill_usd


def test_the_programs_random_sequence_is_left_alone(guarded, provider):
    from opentelemetry.trace import NoOpTracerProvider

    guarded(tracer_provider=NoOpTracerProvider())
    state = random.getstate()
    (GenericFakeChatModel(messages=iter("a")) | StrOutputParser()).batch(["hi"])
    assert random.getstate() == state


@pytest.mark.parametrize("run_id", [uuid.uuid4(), "0b9f8a52-6a0c-4c0e-9c55-2d4b7f3e1a10"])
def test_a_run_id_of_the_programs_own(guarded, provider, run_id):
    spans = guarded()
    for _ in range(2):
        (provider.chat() | StrOutputParser()).invoke("hi", {"run_id": run_id})
    assert [parent for name, parent in tree(spans) if "chat" in name] == [
        "invoke_workflow RunnableSequence"
    ] * 2
    assert len(set(spans.of("spendfuse.run.id"))) == 2


async def test_nothing_is_left_behind(guarded, provider):
    guarded("rules: [{name: loop, per: run, limit: {node_visits: 2}}]")
    provider.always(SHORT)
    gc.collect()
    before = len(places._places)
    with pytest.raises(spendfuse.BudgetExceeded):
        await graphs.cycle(provider.chat()).ainvoke(graphs.QUESTION)
    next(graphs.cycle(provider.chat()).stream(graphs.QUESTION))
    await asyncio.sleep(0)
    gc.collect()
    assert len(places._places) <= before


def test_metrics(guarded, provider):
    reader = InMemoryMetricReader()
    guarded(
        "rules: [{name: one, per: process, limit: {calls: 1}}]",
        meter_provider=MeterProvider([reader]),
    )
    with spendfuse.labels(user="u-1", session="s-1"), pytest.raises(spendfuse.BudgetExceeded):
        for _ in range(2):
            provider.chat().invoke("hi")
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points for metric in scope.metrics}
    assert points["spendfuse.cost"][0].value == float(provider.bill_usd)
    assert sorted(point.sum for point in points["gen_ai.client.token.usage"]) == [1, 1500]
    assert points["gen_ai.client.operation.duration"][0].count == 1
    assert points["spendfuse.refusals"][0].attributes["spendfuse.rule"] == "one"
    values = {v for each in points.values() for point in each for v in point.attributes.values()}
    assert not values & {"u-1", "s-1"}


@pytest.mark.parametrize(
    "target",
    [
        "spendfuse.langchain.run_tree.surrounding",
        "spendfuse.langchain.requests.locate",
        "spendfuse.langchain.descriptions.describe",
        "spendfuse.langchain.shaping.trim_history",
        "spendfuse.guard.guard.judge",
        "spendfuse.langchain.descriptions.with_output_limit",
        "spendfuse.langchain.meter.Meter._cost",
        "spendfuse.langchain.outcomes.shape",
        "spendfuse.runtime.end_call",
        "spendfuse.langchain.run_tree.end_step",
    ],
)
async def test_a_bug_of_ours_changes_nothing_and_is_logged_once(
    guarded, provider, monkeypatch, caplog, faults_file, target
):
    provider.always(SHORT)
    chain = provider.chat() | StrOutputParser()
    expected = chain.invoke("hi")
    spans = guarded("""
        rules:
          - {name: cap, per: run, limit: {usd: 0.10}}
          - {name: history, per: call, limit: {messages: 5}, action: trim}
    """)

    def bug(*_, **__):
        raise ZeroDivisionError(SECRET)

    monkeypatch.setattr(target, bug)
    assert (
        chain.invoke("hi") == await chain.ainvoke("hi") == "".join(chain.stream("hi")) == expected
    )
    assert [record.name for record in caplog.records].count("spendfuse") == 1
    assert SECRET not in caplog.text
    assert not spans.guard.flights
    caplog.clear()
    faults_file.unlink()
