"""The Python API."""

import asyncio
import contextvars
import pickle
import queue
from datetime import UTC, datetime
from decimal import Decimal

import pytest
import time_machine
from langchain_core.runnables import RunnableLambda

import spendfuse
from spendfuse import Budget, BudgetExceeded, Killed
from spendfuse.wire.kills import Kill
from tests.support import graphs
from tests.support.provider import Reply


def test_a_budget_switches_spendfuse_on_by_itself(guarded, provider):
    guarded()
    spendfuse.SpendfuseInstrumentor().uninstrument()
    with Budget(usd=0.05) as budget, pytest.raises(BudgetExceeded):
        for _ in range(10):
            provider.chat().invoke("hi")
    assert budget.report().usd == provider.bill_usd <= Decimal("0.05")


async def test_budgets_nest_and_are_entered_again(guarded, provider):
    guarded()
    model, conversation = provider.chat(max_tokens=100), Budget(calls=3, name="conversation")
    async with conversation, Budget(calls=1):
        await model.ainvoke("hi")
        with pytest.raises(BudgetExceeded, match=r"^Budget: 1 of 1 call spent"):
            await model.ainvoke("hi")
    await model.ainvoke("outside")
    with conversation, conversation:
        results = await asyncio.gather(
            *(model.ainvoke("hi") for _ in range(3)), return_exceptions=True
        )
    assert [getattr(result, "rule", None) for result in results].count("conversation") == 1
    assert (conversation.report().calls, conversation.report().refused) == (3, 2)


def test_a_budget_counts_loops_and_time(guarded, provider):
    guarded()
    provider.always(Reply(tokens=1))
    graph = graphs.cycle(provider.chat())
    with Budget(node_visits=2), pytest.raises(BudgetExceeded, match="3 steps"):
        graph.invoke(graphs.QUESTION)
    with spendfuse.run():
        with Budget(seconds=0.1), pytest.raises(BudgetExceeded, match="time limit"):
            graph.invoke(graphs.QUESTION)
        assert provider.chat().invoke("the run around it goes on")


def test_report_by_stage(guarded, provider):
    guarded()
    model = provider.chat()
    chain = model.with_config(run_name="draft") | str | model.with_config(run_name="review")
    with Budget() as budget:
        chain.invoke("hi")
    report = budget.report()
    assert list(report.stages) == ["draft", "review"]
    assert report.usd == provider.bill_usd == sum(stage.usd for stage in report.stages.values())
    assert report.tokens == provider.input_tokens + provider.output_tokens
    assert str(report).splitlines()[1].split() == ["draft", "1", "0", "1,501", "$0.0150"]


@pytest.mark.parametrize("limit", [{"usd": -1}, {"usd": float("nan")}, {"tokens": 1.5}])
def test_a_limit_that_makes_no_sense(limit):
    with pytest.raises(ValueError, match=rf"^Budget\({next(iter(limit))}="):
        Budget(**limit)


def test_remaining_is_the_tightest_room(guarded, provider):
    guarded("rules: [{name: run, per: run, limit: {usd: 0.05, calls: 9, seconds: 600}}]")

    def step(_):
        provider.chat().invoke("hi")
        return spendfuse.remaining()

    with Budget(usd=1, calls=2):
        room = RunnableLambda(step).invoke(None)
    assert 500 < room.pop("seconds") < 600
    assert room == {"usd": Decimal("0.05") - provider.bill_usd, "calls": 1}


def test_run_makes_several_invokes_one(guarded, provider):
    spans = guarded("rules: [{name: two, per: run, limit: {calls: 2}}]")
    with spendfuse.run() as run_id, pytest.raises(BudgetExceeded):
        for _ in range(3):
            with spendfuse.run():
                provider.chat().invoke("hi")
    assert spans.of("spendfuse.run.id") == [run_id] * 3


def test_labels_hold_in_a_generator_whose_steps_each_get_a_new_context(guarded, provider, caplog):
    spans = guarded()
    model = provider.chat(max_tokens=20)

    def twice(_):
        yield from model.stream("one")
        yield from model.stream("two")

    def body():
        with spendfuse.labels(tenant="acme"):
            yield from RunnableLambda(twice).stream(None)

    chunks = body()
    while contextvars.copy_context().run(next, chunks, None) is not None:
        pass
    assert spans.of("spendfuse.label.tenant") == ["acme", "acme"]
    assert "Make the generator async" in caplog.text


async def test_ensure_raises_what_a_call_would(guarded, provider):
    guarded("rules: [{name: cap, per: [process, tenant], limit: {usd: 0.02}}]")
    with spendfuse.labels(tenant="acme"):
        await spendfuse.aensure()
        with pytest.raises(BudgetExceeded):
            for _ in range(2):
                provider.chat().invoke("hi")
        with pytest.raises(BudgetExceeded, match="tenant=acme"):
            spendfuse.ensure()
    with spendfuse.labels(tenant="globex"):
        spendfuse.ensure()


def test_a_refusal_says_everything_and_can_be_pickled(guarded, provider):
    guarded("""
        timezone: Europe/Berlin
        rules: [{name: daily, per: [process, tenant], window: day, limit: {usd: 0.016}}]
    """)
    model = provider.chat(max_tokens=1500)
    noon = datetime(2027, 1, 5, 12, tzinfo=UTC)
    with time_machine.travel(noon) as clock, spendfuse.labels(tenant="acme"):
        model.invoke("hi")
        with pytest.raises(BudgetExceeded) as caught:
            model.invoke("hi")
        clock.move_to(caught.value.retry_at)
        model.invoke("a new day")
    stop = pickle.loads(pickle.dumps(caught.value))
    assert str(stop) == (
        "daily (tenant=acme): $0.015 of $0.016 spent; "
        "this call needs up to $0.00322; resets at 00:00 CET"
    )
    assert (stop.cause, stop.rule, stop.key) == ("exhausted", "daily", {"tenant": "acme"})
    assert (stop.measure, stop.limit, stop.spent) == ("usd", Decimal("0.016"), Decimal("0.0150025"))
    assert stop.retry_at == datetime(2027, 1, 5, 23, tzinfo=UTC)


def test_a_wait_rule_waits_for_the_next_window(guarded, provider):
    guarded("rules: [{name: pace, per: process, window: minute, limit: {calls: 1}, action: wait}]")
    model = provider.chat(max_tokens=1)
    model.invoke("warm up")
    minute = datetime(2030, 1, 1, tzinfo=UTC)
    with time_machine.travel(minute.replace(second=59, microsecond=500_000), tick=True):
        model.invoke("now")
        model.invoke("next minute")
        assert datetime.now(UTC) >= minute.replace(minute=1)


def test_on_kill_hears_of_each_kill_once(guarded, provider, monkeypatch):
    monkeypatch.setattr("spendfuse.kill_handlers._handlers", [])
    guard, heard = guarded().guard, queue.Queue()
    first, second = Kill("1", {"tenant": ("acme",)}, "abuse"), Kill("2", {"user": ("a", "b")})
    guard.set_kills([first])
    spendfuse.on_kill(heard.put)
    assert heard.get(timeout=30) == spendfuse.Kill("1", {"tenant": "acme"}, "abuse", None)
    guard.set_kills([first, second])
    assert heard.get(timeout=30).match == {"user": ["a", "b"]}

    with spendfuse.labels(tenant="acme"), pytest.raises(Killed) as caught:
        provider.chat().invoke("hi")
    assert pickle.loads(pickle.dumps(caught.value)).reason == "abuse"
    provider.chat().invoke("others go on")
