"""Subclasses, mixins, workers and the other things that programs really do."""

import asyncio
import contextlib
import inspect
from decimal import Decimal
from queue import Queue
from threading import Thread

import pytest
from langchain_core.language_models import BaseChatModel, FakeListChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, get_buffer_string
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.func import entrypoint, task

import spendfuse
from spendfuse import Budget, BudgetExceeded
from tests.support.provider import Reply, prose


def openai(kind, provider, **fields):
    return kind(model="gpt-4o", base_url=f"{provider.url}/v1", api_key="x", **fields)


async def test_a_model_named_in_the_call(guarded, provider):
    spans = guarded()
    model = provider.chat().bind(model="gpt-4o-mini")
    model.invoke("hi")
    await model.ainvoke("hi")
    list(model.stream("hi"))
    model.batch(["hi"])
    assert spans.of("gen_ai.request.model") == ["gpt-4o-mini"] * 4


def test_async_methods_stay_async(guarded):
    guarded()
    assert inspect.iscoroutinefunction(Runnable.abatch)
    assert inspect.isasyncgenfunction(Runnable.abatch_as_completed)
    assert inspect.isasyncgenfunction(BaseChatModel.astream)


def test_a_mixin_hides_no_method_of_a_later_base(guarded):
    guarded()

    class Mixin(BaseChatModel):
        pass

    class Mixed(Mixin, ChatOpenAI):
        pass

    assert Mixed._agenerate is ChatOpenAI._agenerate


class WithBackup(ChatOpenAI):
    backup: object = FakeListChatModel(responses=["unused"])


class Moderated(ChatOpenAI):
    def _generate(self, messages, *args, **kwargs):
        ChatOpenAI(model="gpt-4o-mini", base_url=self.openai_api_base, api_key="x").invoke("ok?")
        return super()._generate(messages, *args, **kwargs)


class Voting(ChatOpenAI):
    def _generate(self, messages, *args, **kwargs):
        generate = super()._generate
        return [generate(messages, *args, **kwargs) for _ in range(3)][-1]


@pytest.mark.parametrize("kind", [WithBackup, Moderated, Voting])
def test_a_subclass_of_a_client_is_capped(guarded, provider, kind):
    spans = guarded()
    with Budget(usd=0.10) as budget:
        openai(kind, provider).batch(["hi"] * 12, return_exceptions=True)
    assert Decimal("0.075") <= provider.bill_usd <= Decimal("0.10")
    assert spans.nano_usd() == provider.bill_nano_usd
    assert budget.report().calls == len(provider.requests)


def test_a_subclass_that_yields_before_it_sends_is_counted_once(guarded, provider):
    class Announcing(ChatOpenAI):
        def _stream(self, *args, **kwargs):
            yield ChatGenerationChunk(message=AIMessageChunk("Thinking. "))
            yield from super()._stream(*args, **kwargs)

    spans = guarded()
    list(openai(Announcing, provider).stream("hi"))
    assert spans.of("spendfuse.cost.nano_usd") == [provider.bill_nano_usd]


def test_tools_that_are_set_on_the_model_are_part_of_the_bound(guarded, provider):
    guarded()
    tools = [{"type": "function", "function": {"name": "a", "description": prose(20_000)}}]
    with Budget(usd=0.02), pytest.raises(BudgetExceeded):
        provider.chat(model_kwargs={"tools": tools}).invoke("hi")
    assert not provider.requests


def test_a_custom_model_that_gives_no_reason_isnt_shortened_in_silence(guarded):
    class Custom(BaseChatModel):
        model_name: str = "gpt-4o"
        max_tokens: int = 1500

        @property
        def _llm_type(self):
            return "custom"

        def _generate(self, messages, stop=None, run_manager=None, **kwargs):
            usage = {"input_tokens": 1, "output_tokens": self.max_tokens, "total_tokens": 0}
            reply = AIMessage("...", usage_metadata=usage)
            return ChatResult(generations=[ChatGeneration(message=reply)])

    guarded()
    with Budget(usd=0.005), pytest.raises(BudgetExceeded, match="the reply was cut"):
        Custom().invoke("hi")


def test_a_stream_past_the_programs_own_limit_goes_on_while_there_is_room(guarded, provider):
    guarded()
    model = provider.chat(max_tokens=50)
    provider.script(Reply(tokens=600, ignores_limit=True), Reply(endless=True, ignores_limit=True))
    with Budget(usd=1000):
        assert len("".join(chunk.text for chunk in model.stream("hi")).split()) == 600
    with Budget(output_tokens=300), pytest.raises(BudgetExceeded, match="cut at 300 tokens"):
        list(model.stream("hi"))


def test_structured_output_is_no_repeated_tool(guarded, provider):
    guarded("rules: [{name: loop, per: run, limit: {tool_repeats: 2}}]")
    provider.always(Reply(tokens=5, tool_calls=[("Grade", {"relevant": True})]))
    schema = {"title": "Grade", "description": "", "properties": {"relevant": {"type": "boolean"}}}
    grader = provider.chat().with_structured_output(schema, method="function_calling")
    with spendfuse.run():
        assert [grader.invoke(f"document {n}") for n in range(5)] == [{"relevant": True}] * 5


def test_an_agent_that_runs_its_tools_by_hand_is_stopped(guarded, provider):
    guarded("rules: [{name: loop, per: run, limit: {tool_repeats: 3}}]")
    provider.always(Reply(tokens=5, tool_calls=[("lookup", {"order": "A-1"})]))
    model, messages = provider.chat(), [("user", "hi")]
    with spendfuse.run(), pytest.raises(BudgetExceeded, match="4 times"):
        for _ in range(10):
            reply = model.invoke(messages)
            answer = {"role": "tool", "content": "no", "tool_call_id": reply.tool_calls[0]["id"]}
            messages += [reply, answer]
    assert len(provider.requests) == 4


def test_tasks_of_the_functional_api_that_run_in_turn_are_visits(guarded, provider):
    guarded("rules: [{name: loop, per: run, limit: {branches: 2, node_visits: 5}}]")
    provider.always(Reply(tokens=5))
    model = provider.chat()

    @task
    def step(_number):
        return model.invoke("hi").text

    @entrypoint()
    def flow(count):
        return [step(number).result() for number in range(count)]

    assert len(flow.invoke(5)) == 5
    with pytest.raises(BudgetExceeded, match="6 steps"):
        flow.invoke(30)


@pytest.mark.parametrize(("daemon", "outcome"), [(True, "ok"), (False, "refused")])
def test_a_thread_that_outlives_its_block(guarded, provider, daemon, outcome):
    spans = guarded()
    model, jobs = provider.chat(), Queue()

    def work():
        for config in iter(jobs.get, None):
            with contextlib.suppress(BudgetExceeded):
                model.invoke("hi", config)

    with spendfuse.labels(tenant="acme"), Budget(calls=0):
        worker = Thread(target=work, daemon=daemon)
        worker.start()
    for job in ({"configurable": {"tenant": "globex"}}, {}, None):
        jobs.put(job)
    worker.join()
    assert spans.of("spendfuse.label.tenant") == ["globex", "acme"]
    assert spans.of("spendfuse.outcome") == [outcome] * 2
    assert len(set(spans.of("spendfuse.run.id"))) == 2


@pytest.mark.parametrize("way", ["gather", "to_thread"])
async def test_a_call_inside_its_own_stream_by_way_of_another_task(guarded, provider, way):
    guarded("rules: [{name: cap, per: process, limit: {usd: 0.10}}]")
    provider.always(Reply(endless=True))
    model = provider.chat()
    async with contextlib.aclosing(model.astream("hi")) as chunks:
        await anext(chunks)
        with pytest.raises(BudgetExceeded, match="can't end until this one"):
            if way == "gather":
                await asyncio.gather(model.ainvoke("meanwhile"))
            else:
                await asyncio.to_thread(model.invoke, "meanwhile")


@pytest.mark.skipif(not hasattr(BaseChatModel, "_chat_model_stream_v3"), reason="no v3 streams")
def test_a_model_keeps_its_state_through_event_streams(guarded):
    guarded()
    model = FakeListChatModel(responses=["one", "two"])
    assert [model.stream_events("hi", version="v3").output.text for _ in "ab"] == ["one", "two"]


@pytest.mark.parametrize("kind", ["chat", "completions"])
def test_a_history_that_buffer_memory_pastes_into_one_text_is_trimmed(guarded, provider, kind):
    guarded("rules: [{name: history, per: call, limit: {input_tokens: 500}, action: trim}]")
    turns = [
        message(f"{n} {prose(50)}") for n in range(20) for message in (HumanMessage, AIMessage)
    ]
    getattr(provider, kind)().invoke(f"Be kind.\n{get_buffer_string(turns)}\nHuman: now?\nAI:")
    (request,) = provider.requests
    assert 350 <= request.input_tokens <= 500
    assert all(part in str(request.body) for part in ("Be kind.", "AI: 19", "Human: now?"))


def test_a_stream_of_single_letters_is_not_taken_for_more_tokens_than_it_has(guarded):
    guarded("rules: [{name: reply, per: call, limit: {output_tokens: 300}, action: trim}]")
    model = FakeListChatModel(responses=[prose(200)])
    assert "".join(chunk.text for chunk in model.stream("hi")) == prose(200)


def test_a_wrapper_with_a_cache_of_its_own(guarded, provider):
    inner, memo = provider.chat(), {}

    class Remembering(BaseChatModel):
        model: object

        @property
        def _llm_type(self):
            return "remembering"

        def _generate(self, messages, stop=None, run_manager=None, **kwargs):
            if messages[0].text not in memo:
                memo[messages[0].text] = self.model.invoke(messages)
            return ChatResult(generations=[ChatGeneration(message=memo[messages[0].text])])

    spans = guarded("rules: [{name: cap, per: process, limit: {usd: 1}}]")
    for question in "aab":
        Remembering(model=inner).invoke(question)
    assert spans.nano_usd() == provider.bill_nano_usd


@pytest.mark.parametrize("is_async", [False, True])
async def test_the_programs_own_span_inside_a_tool_is_the_tools_child(guarded, is_async):
    spans = guarded()

    @tool
    def query(text: str) -> None:
        """Ask the database."""
        spans.provider.get_tracer("app").start_span("SELECT").end()

    await query.ainvoke("x") if is_async else query.invoke("x")
    select, tool_span = spans.all()
    assert select.parent.span_id == tool_span.context.span_id


def test_a_variable_that_is_set_after_the_imports_still_guards(
    guarded, provider, tmp_path, monkeypatch
):
    guarded()
    provider.chat().invoke("before load_dotenv")
    (tmp_path / "late.yaml").write_text("rules: [{name: none, per: run, limit: {calls: 0}}]")
    monkeypatch.setenv("SPENDFUSE_RULES", str(tmp_path / "late.yaml"))
    with pytest.raises(BudgetExceeded):
        provider.chat().invoke("after")


def test_a_model_whose_settings_change_between_calls(guarded, provider):
    spans = guarded("rules: [{name: reply, per: call, limit: {output_tokens: 2000}}]")
    model = provider.chat(model_kwargs={"user": "first"})
    model.invoke("hi")
    model.model_name = "gpt-4o-mini"
    model.invoke("hi")
    model.model_kwargs["user"] = "second"
    model.invoke("hi")
    assert [request.body["user"] for request in provider.requests] == ["first", "first", "second"]
    assert spans.of("gen_ai.request.model") == [request.model for request in provider.requests]
    assert provider.requests[1].model == "gpt-4o-mini"
