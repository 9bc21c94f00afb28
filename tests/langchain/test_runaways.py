"""Each kind of runaway, and the rule that stops it."""

import asyncio
import contextlib
import time
from decimal import Decimal

import pytest
from langchain.agents import create_agent, middleware
from langchain_core.caches import InMemoryCache
from langchain_core.documents import Document
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.output_parsers import JsonOutputParser
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda, RunnableParallel
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import RetryPolicy, Send

import spendfuse
from spendfuse import BudgetExceeded, Killed
from spendfuse.wire.kills import Kill
from tests.support import graphs
from tests.support.provider import VENDORS, Reply, prose

SHORT = Reply(tokens=5)
LOOKUP = Reply(tokens=5, tool_calls=[("lookup", {"order": "A-1"})])


def rule(per, limit, more=""):
    return f"rules: [{{name: the-rule, per: {per}, limit: {{{limit}}}, {more}}}]"


@pytest.mark.parametrize("vendor", ["openai", "anthropic"])
@pytest.mark.parametrize("is_async", [False, True])
async def test_calls_stop_retries_inside_retries(guarded, provider, vendor, is_async):
    provider.always(Reply(status=500))
    quick = {"stop_after_attempt": 3, "wait_exponential_jitter": False}
    model = provider.chat(vendor, max_retries=2, max_tokens=10).with_retry(**quick)
    chain = (model | JsonOutputParser()).with_retry(**quick)

    async def invoke():
        return await (chain.ainvoke("hi") if is_async else asyncio.to_thread(chain.invoke, "hi"))

    with pytest.raises(Exception, match="scripted error"):
        await invoke()
    assert len(provider.requests) == 27

    spans = guarded(rule("run", "calls: 3"))
    with pytest.raises(BudgetExceeded):
        await invoke()
    assert len(provider.requests) == 27 + 3
    assert spans.of("spendfuse.outcome") == ["error", "refused"]


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_retry_by_the_sdk_is_refused_as_a_request_of_its_own(guarded, provider, vendor):
    spans = guarded(rule("run", "calls: 1"))
    provider.always(Reply(status=429))
    with pytest.raises(BudgetExceeded, match="1 of 1 call spent"):
        provider.chat(vendor, max_retries=5, max_tokens=10).invoke("hi")
    assert len(provider.requests) == len(spans.calls()) == 1


def test_no_retrying_layer_retries_a_refusal(guarded, provider):
    spans = guarded(rule("run", "calls: 0"))
    model = provider.chat()
    graph = StateGraph(MessagesState)
    graph.add_node("ask", lambda _: model.invoke("hi"), retry_policy=RetryPolicy())
    graph.add_edge(START, "ask")
    with pytest.raises(BudgetExceeded):
        graph.compile().invoke(graphs.QUESTION)
    with pytest.raises(BudgetExceeded):
        model.with_retry().invoke("hi")
    assert len(spans.calls()) == 2


@pytest.mark.skipif(not hasattr(middleware, "ModelRetryMiddleware"), reason="new in langchain 1.1")
def test_the_retry_middleware_does_not_retry_a_refusal(guarded, provider):
    spans = guarded(rule("run", "calls: 0"))
    retrying = middleware.ModelRetryMiddleware(on_failure="error")
    with pytest.raises(BudgetExceeded):
        create_agent(provider.chat(), middleware=[retrying]).invoke(graphs.QUESTION)
    assert len(spans.calls()) == 1


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("per", ["call", "run"])
@pytest.mark.parametrize("is_async", [False, True])
async def test_seconds_close_a_stalled_stream(guarded, provider, vendor, per, is_async):
    model = provider.chat(vendor)
    provider.script(SHORT, SHORT)
    list(model.stream("warm up"))
    [chunk async for chunk in model.astream("warm up")]
    guarded(rule(per, "seconds: 0.3"))
    provider.always(Reply(stall_after_chunks=2))
    with pytest.raises(BudgetExceeded) as caught:
        if is_async:
            [chunk async for chunk in model.astream("hi")]
        else:
            list(model.stream("hi"))
    assert (caught.value.cause, caught.value.limit) == ("deadline", 0.3)
    assert caught.value.spent < 5
    provider.wait_until_idle()
    assert all(request.closed_at for request in provider.requests[2:])


@pytest.mark.parametrize("is_async", [False, True])
async def test_seconds_end_a_plain_call(guarded, provider, is_async):
    model = provider.chat(max_retries=2)
    guarded(rule("call", "seconds: 0.2"))
    provider.always(Reply(delay_seconds=60))
    with pytest.raises(BudgetExceeded, match="time limit"):
        await model.ainvoke("hi") if is_async else model.invoke("hi")
    assert len(provider.requests) <= 1


async def test_seconds_cancel_a_model_that_uses_no_socket(guarded):
    guarded(rule("call", "seconds: 0.1"))
    with pytest.raises(BudgetExceeded, match="time limit"):
        [chunk async for chunk in FakeListChatModel(responses=["ab"], sleep=60).astream("hi")]
    assert asyncio.current_task().cancelling() == 0


def swallowing(model):
    def node(_state):
        with contextlib.suppress(Exception):
            model.invoke("hi")

    return node


def test_a_runs_deadline_latches(guarded, provider):
    guarded(rule("run", "seconds: 0.2"))
    provider.always(SHORT)
    model = provider.chat()
    with pytest.raises(BudgetExceeded) as caught:
        graphs.cycle(model, swallowing(model)).invoke(graphs.QUESTION)
    assert caught.value.cause == "deadline"


def test_an_agent_that_always_asks_for_a_tool_stops_at_the_cap(guarded, provider):
    guarded(rule("run", "usd: 0.10"))
    provider.always(Reply(tokens=1000, tool_calls=LOOKUP.tool_calls))
    with pytest.raises(BudgetExceeded):
        graphs.agent(provider.chat()).invoke(graphs.QUESTION)
    assert len(provider.requests) <= 10
    assert provider.bill_usd <= Decimal("0.10")


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("stream_mode", ["values", "messages"])
def test_a_fourth_identical_tool_call_doesnt_run_and_the_thread_can_go_on(
    guarded, provider, vendor, stream_mode
):
    guarded(rule("run", "tool_repeats: 3"))
    provider.always(LOOKUP)
    ran, config = [], {"configurable": {"thread_id": "1"}}
    graph = graphs.agent(provider.chat(vendor, max_tokens=500), ran, InMemorySaver())
    with pytest.raises(BudgetExceeded, match="lookup would run 4 times") as caught:
        list(graph.stream(graphs.QUESTION, config, stream_mode=stream_mode))
    assert caught.value.cause == "loop"
    assert "A-1" not in str(caught.value)
    assert ran == ["A-1"] * 3
    assert graph.get_state(config).values["messages"][-1].type == "tool"

    provider.always(Reply(text="Sorry, I can't find it."))
    assert "Sorry" in graph.invoke(None, config)["messages"][-1].text


def test_tool_calls_with_other_arguments_are_no_repeats(guarded, provider):
    guarded(rule("run", "tool_repeats: 1"))
    provider.script(*(Reply(tokens=5, tool_calls=[("lookup", {"order": n})]) for n in "abcd"))
    ran = []
    graphs.agent(provider.chat(), ran).invoke(graphs.QUESTION)
    assert ran == list("abcd")


def test_a_tool_that_the_program_itself_repeats(guarded):
    guarded(rule("run", "tool_repeats: 2"))
    ran = []

    @tool
    def ping(host: str, port: int) -> None:
        """Ping."""
        ran.append(host)

    with spendfuse.run(), pytest.raises(BudgetExceeded):
        ping.invoke({"host": "a", "port": 1})
        ping.invoke({"port": 1, "host": "a"})
        ping.invoke({"host": "a", "port": 1})
    assert len(ran) == 2


@pytest.mark.parametrize("is_async", [False, True])
async def test_node_visits_stop_a_cycle(guarded, provider, is_async):
    guarded(rule("run", "node_visits: 4", "match: {tenant: acme}"))
    provider.always(SHORT)
    graph, config = graphs.cycle(provider.chat()), {"metadata": {"tenant": "acme"}}
    with pytest.raises(BudgetExceeded, match="node think would run in 5 steps"):
        await graph.ainvoke({}, config) if is_async else graph.invoke({}, config)
    assert len(provider.requests) == 4


def fanning_out(model, width):
    graph = StateGraph(MessagesState)
    graph.add_node("worker", lambda _: {"messages": [model.invoke("hi")]})
    graph.add_conditional_edges(START, lambda _: [Send("worker", {}) for _ in range(width)])
    return graph.compile()


FAN_OUTS = {
    "parallel": lambda model, n: RunnableParallel({str(i): model for i in range(n)}),
    "parallel chains": lambda model, n: RunnableParallel(
        {str(i): model | (lambda _: "again") | model for i in range(n)}
    ),
    "send": lambda model, n: (lambda _: graphs.QUESTION) | fanning_out(model, n),
    "batch": lambda model, n: RunnableLambda(lambda _: model.batch(["hi"] * n)),
    "chain batch": lambda model, n: RunnableLambda(lambda _: (model | str).batch(["hi"] * n)),
}


@pytest.mark.parametrize("kind", FAN_OUTS)
@pytest.mark.parametrize("is_async", [False, True])
async def test_branches(guarded, provider, kind, is_async):
    guarded(rule("run", "branches: 3, node_visits: 1"))
    provider.always(SHORT)

    async def run(width):
        chain = FAN_OUTS[kind](provider.chat(), width)
        return await chain.ainvoke("hi") if is_async else chain.invoke("hi")

    await run(3)
    sent = len(provider.requests)
    with pytest.raises(BudgetExceeded, match="4 parallel branches"):
        await run(10)
    provider.wait_until_idle()
    assert len(provider.requests) <= 2 * sent


def test_each_item_of_a_top_level_batch_is_a_run(guarded, provider):
    spans = guarded(rule("run", "branches: 1, calls: 1"))
    provider.always(SHORT)
    (provider.chat() | str).batch(["hi"] * 5)
    provider.chat().batch(["hi"] * 5)
    assert len(set(spans.of("spendfuse.run.id"))) == 10


def chat_of_twenty_turns(model):
    history = [SystemMessage(prose(400))]
    for _ in range(20):
        history.append(HumanMessage(prose(150)))
        history.append(model.invoke(history))
    return history


@pytest.mark.parametrize("vendor", VENDORS)
def test_trimming_halves_a_chats_input(guarded, provider, vendor):
    provider.always(Reply(tokens=200))
    model = provider.chat(vendor, max_tokens=300)
    chat_of_twenty_turns(model)
    assert provider.input_tokens == 77_500

    spans = guarded(rule("call", "input_tokens: 2000", "action: trim"))
    assert len(chat_of_twenty_turns(model)) == 41
    assert provider.input_tokens - 77_500 < 37_000
    assert max(request.input_tokens for request in provider.requests[20:]) <= 2000
    assert spans.of("spendfuse.rule")[::19] == [None, "the-rule"]


def test_trimming_by_messages_keeps_the_system_prompt_and_the_question(guarded, provider):
    guarded(rule("call", "messages: 4", "action: trim"))
    turns = [kind(f"{n}") for n in range(5) for kind in (HumanMessage, AIMessage)]
    list(provider.chat().stream([SystemMessage("rules"), *turns, HumanMessage("now")]))
    sent = [message["content"] for message in provider.requests[0].body["messages"]]
    assert sent == ["rules", "4", "4", "now"]


@pytest.mark.parametrize("action", ["block", "trim"])
def test_a_prompt_that_cant_fit_is_refused(guarded, provider, action):
    guarded(rule("call", "input_tokens: 100", f"action: {action}"))
    with pytest.raises(BudgetExceeded) as caught:
        provider.chat().invoke(prose(500))
    assert caught.value.cause == "too_large"
    assert not provider.requests


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_reply_is_shortened_in_silence_only_by_a_trim_rule(guarded, provider, vendor):
    model = provider.chat(vendor)
    guarded(rule("call", "output_tokens: 50"))
    with pytest.raises(BudgetExceeded, match="cut at 50 tokens") as caught:
        model.invoke("hi")
    assert caught.value.partial.usage_metadata["output_tokens"] == 50

    spans = guarded(rule("call", "output_tokens: 50", "action: trim"))
    assert model.invoke("hi").usage_metadata["output_tokens"] == 50
    assert spans.of("spendfuse.rule") == ["the-rule"]


def test_the_programs_own_lower_limit_raises_nothing(guarded, provider):
    guarded(rule("call", "output_tokens: 50"))
    assert provider.chat(max_tokens=20).invoke("hi").usage_metadata["output_tokens"] == 20


@pytest.mark.parametrize("limit", ["output_tokens: 300", "usd: 0.004"])
def test_a_trimmed_reply_isnt_cached_as_the_whole_one(guarded, provider, limit):
    model = provider.chat(cache=InMemoryCache())
    guarded(rule("call", limit, "action: trim"))
    model.invoke("hi")
    guarded("rules: []")
    assert model.invoke("hi").usage_metadata["output_tokens"] == 1500


class Shelf(BaseRetriever):
    def _get_relevant_documents(self, query):
        return [Document(prose(100), id=str(rank)) for rank in range(10)]


async def test_retrieved_tokens(guarded):
    guarded(rule("call", "retrieved_tokens: 380", "action: trim"))
    assert [document.id for document in Shelf().invoke("q")] == ["0", "1", "2"]
    assert len(await (Shelf() | (lambda found: found)).ainvoke("q")) == 3
    guarded(rule("call", "retrieved_tokens: 380"))
    with pytest.raises(BudgetExceeded, match="retrieved tokens"):
        Shelf().invoke("q")


def test_one_stage_cant_eat_the_runs_budget(guarded, provider):
    guarded(rule("[run, stage]", "calls: 2", "match: {stage: research}"))
    provider.always(SHORT)
    model = provider.chat()
    research = RunnableLambda(lambda _: [swallowing(model)(_) for _ in range(5)])
    write = RunnableLambda(lambda _: [model.invoke("hi") for _ in range(3)])
    (research.with_config(run_name="research") | write.with_config(run_name="write")).invoke("")
    assert len(provider.requests) == 2 + 3


@pytest.mark.parametrize("way", ["invoke", "stream"])
def test_downgrade(guarded, provider, way):
    spans = guarded(rule("process", "usd: 0.02", "action: downgrade, to: {gpt-4o: gpt-4o-mini}"))
    provider.always(Reply(chunk_tokens=500))
    model = provider.chat()
    for _ in range(4):
        list(getattr(model, way)("hi"))
    assert [request.model for request in provider.requests] == 2 * ["gpt-4o"] + 2 * ["gpt-4o-mini"]
    assert spans.of("spendfuse.rule") == [None, None, "the-rule", "the-rule"]
    assert spans.nano_usd() == provider.bill_nano_usd
    assert model.model_name == "gpt-4o"


def test_an_alert_rule_stops_nothing_and_tells_once(guarded, provider):
    spans = guarded(rule("process", "calls: 2", "action: alert"))
    provider.always(SHORT)
    for _ in range(4):
        provider.chat().invoke("hi")
    assert spans.of("spendfuse.crossed") == [None, ("100 calls the-rule",), None, None]


def test_require(guarded, provider):
    guarded("{require: {tenant: '*', plan: [free, paid]}, labels: {plan: plan}}")
    model = provider.chat()
    for metadata in ({"plan": "free"}, {"tenant": "a", "plan": "gold"}):
        with pytest.raises(BudgetExceeded) as caught:
            model.invoke("hi", {"metadata": metadata})
        assert caught.value.cause == "unlabelled"
    model.invoke("hi", {"metadata": {"tenant": "a", "plan": "paid"}})
    assert len(provider.requests) == 1


async def test_a_kill_stops_a_subgraph_whose_errors_are_swallowed(guarded, provider):
    spans = guarded()
    provider.always(SHORT)
    model = provider.chat()

    async def step(_state):
        with contextlib.suppress(Exception):
            await model.ainvoke("hi")
        if len(provider.requests) == 2:
            spans.guard.set_kills([Kill("k1", {"tenant": ("acme",)}, "secret reason")])

    subgraph = graphs.cycle(model, step)
    outer = graphs.cycle(model, subgraph.ainvoke)
    with pytest.raises(Killed) as caught:
        await outer.ainvoke(graphs.QUESTION, {"configurable": {"tenant": "acme"}})
    assert len(provider.requests) == 2
    killed = caught.value
    assert (killed.id, killed.match, killed.reason) == ("k1", {"tenant": "acme"}, "secret reason")
    assert "secret" not in str(killed)


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("way", ["stream", "astream", "ainvoke"])
async def test_a_kill_ends_what_is_in_flight(guarded, provider, vendor, way):
    spans = guarded()
    provider.always(Reply(stall_after_chunks=1) if "stream" in way else Reply(delay_seconds=60))
    model = provider.chat(vendor, max_tokens=100)

    async def call():
        if way == "astream":
            return [chunk async for chunk in model.astream("hi")]
        if way == "ainvoke":
            return await model.ainvoke("hi")
        return await asyncio.to_thread(list, model.stream("hi"))

    task = asyncio.create_task(call())
    await asyncio.to_thread(provider.wait_for_requests, 1)
    started = time.monotonic()
    spans.guard.set_kills([Kill("k1", {})])
    with pytest.raises(Killed):
        await task
    await asyncio.to_thread(provider.wait_until_idle)
    assert provider.requests[0].closed_at > started


def test_a_reply_that_ends_by_itself_right_at_the_limit_is_whole(guarded, provider):
    guarded(rule("call", "output_tokens: 50"))
    provider.always(Reply(tokens=50))
    assert provider.chat().invoke("hi").usage_metadata["output_tokens"] == 50
