"""A $0.10 cap and $0.015 calls, judged by the provider's own bill."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import RunnableLambda, RunnableParallel

import spendfuse
from spendfuse import BudgetExceeded
from tests.support import graphs
from tests.support.provider import VENDORS, Reply, prose

CAP = "rules: [{name: cap, per: %s, limit: {usd: 0.10}}]"
OWN_LIMITS = {"openai": 1500, "anthropic": 1000, "google": 2000}  # each makes $0.015
QUICK = Reply(chunk_tokens=250)

every_vendor = pytest.mark.parametrize("vendor", VENDORS)
with_and_without_limit = pytest.mark.parametrize("limited", [True, False])


def model_of(provider, vendor, limited, **options):
    if limited:
        options["max_tokens"] = OWN_LIMITS[vendor]
    # Anthropic's SDK won't send a plain call with its default limit unless it has a time-out.
    return provider.chat(vendor, **{"timeout": 60} | options)


def assert_cap_was_used(provider, spans):
    provider.wait_until_idle()
    assert Decimal("0.075") <= provider.bill_usd <= Decimal("0.10")
    assert not spans.guard.flights


async def drain(chunks):
    return [chunk async for chunk in chunks]


WAYS = {
    "invoke": lambda model: asyncio.to_thread(model.invoke, "hi"),
    "ainvoke": lambda model: model.ainvoke("hi"),
    "stream": lambda model: asyncio.to_thread(lambda: list(model.stream("hi"))),
    "astream": lambda model: drain(model.astream("hi")),
    "astream_events": lambda model: drain((model | StrOutputParser()).astream_events("hi")),
}


@every_vendor
@with_and_without_limit
@pytest.mark.parametrize("way", WAYS)
async def test_a_loop(guarded, provider, vendor, limited, way):
    spans = guarded(CAP % "process")
    provider.always(QUICK)
    model = model_of(provider, vendor, limited)
    with pytest.raises(BudgetExceeded) as caught:
        for _ in range(20):
            await WAYS[way](model)
    assert caught.value.cause == "exhausted"
    assert_cap_was_used(provider, spans)
    assert spans.nano_usd() == provider.bill_nano_usd


@every_vendor
@with_and_without_limit
@pytest.mark.parametrize("way", ["threads", "tasks", "batch", "abatch", "streams"])
async def test_32_at_once(guarded, provider, vendor, limited, way):
    spans = guarded(CAP % "process")
    provider.always(Reply(chunk_tokens=250, delay_seconds=0.01))
    model = model_of(provider, vendor, limited)
    config = {"max_concurrency": 32}
    if way == "threads":
        with ThreadPoolExecutor(32) as pool:
            results = [f.exception() for f in [pool.submit(model.invoke, "hi") for _ in range(32)]]
    elif way == "batch":
        results = await asyncio.to_thread(model.batch, ["hi"] * 32, config, return_exceptions=True)
    elif way == "abatch":
        results = await model.abatch(["hi"] * 32, config, return_exceptions=True)
    else:
        calls = (WAYS["ainvoke" if way == "tasks" else "astream"](model) for _ in range(32))
        results = await asyncio.gather(*calls, return_exceptions=True)
    errors = [result for result in results if isinstance(result, BaseException)]
    assert len(errors) == 26
    assert {error.cause for error in errors} == {"exhausted"}
    assert_cap_was_used(provider, spans)


@every_vendor
@pytest.mark.parametrize("way", ["stream", "astream", "astream_events"])
async def test_an_endless_stream(guarded, provider, vendor, way):
    spans = guarded(CAP % "run")
    provider.always(Reply(endless=True, chunk_tokens=250))
    with pytest.raises(BudgetExceeded) as caught:
        await WAYS[way](provider.chat(vendor))
    assert len(caught.value.partial.text) > 1000
    assert_cap_was_used(provider, spans)


@every_vendor
@pytest.mark.parametrize("way", ["stream", "astream"])
async def test_a_server_that_ignores_its_limit_is_hung_up_on(guarded, provider, vendor, way):
    spans = guarded("rules: [{name: reply, per: call, limit: {output_tokens: 100}}]")
    provider.always(Reply(endless=True, ignores_limit=True))
    with pytest.raises(BudgetExceeded) as caught:
        await WAYS[way](provider.chat(vendor))
    provider.wait_until_idle()
    assert provider.requests[0].closed_at
    assert 80 <= len(caught.value.partial.text.split()) <= 100
    assert spans.of("spendfuse.outcome") == ["cut"]
    assert spans.of("spendfuse.cost.source") == ["estimated"]


@every_vendor
@pytest.mark.parametrize("mode", ["values", "updates", "messages", "events", "sync messages"])
async def test_a_graph_that_cycles(guarded, provider, vendor, mode):
    spans = guarded(CAP % "run")
    provider.always(QUICK)
    graph = graphs.cycle(model_of(provider, vendor, limited=False))
    with pytest.raises(BudgetExceeded):
        if mode == "events":
            await drain(graph.astream_events(graphs.QUESTION))
        elif mode == "sync messages":
            await asyncio.to_thread(list, graph.stream(graphs.QUESTION, stream_mode="messages"))
        else:
            await drain(graph.astream(graphs.QUESTION, stream_mode=mode))
    assert_cap_was_used(provider, spans)


def own_pool(call):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: call(), range(20)))


def own_threads(call):
    threads = [threading.Thread(target=call) for _ in range(20)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def multiprocessing_threads(call):
    from multiprocessing.pool import ThreadPool

    with ThreadPool(4) as pool:
        pool.map(lambda _: call(), range(20))


@pytest.mark.parametrize("spread", [own_pool, own_threads, multiprocessing_threads])
def test_a_run_follows_the_programs_own_threads(guarded, provider, spread):
    spans = guarded(CAP % "run")
    model = provider.chat()

    def call():
        with contextlib.suppress(BudgetExceeded):
            model.invoke("hi")

    RunnableLambda(lambda _: spread(call)).invoke(None, {"configurable": {"tenant": "acme"}})
    assert_cap_was_used(provider, spans)
    assert set(spans.of("spendfuse.label.tenant")) == {"acme"}


@pytest.mark.parametrize("escape", ["argument", "with_config", "chain"])
def test_inner_callbacks_dont_escape_the_run(guarded, provider, escape):
    spans = guarded(CAP % "run")
    model = provider.chat()
    call = {
        "argument": lambda: model.invoke("hi", {"callbacks": []}),
        "with_config": lambda: model.with_config(callbacks=[]).invoke("hi"),
        "chain": lambda: (model | StrOutputParser()).invoke("hi", {"callbacks": []}),
    }[escape]
    with pytest.raises(BudgetExceeded):
        RunnableLambda(lambda _: [call() for _ in range(20)]).invoke(None)
    assert_cap_was_used(provider, spans)


@every_vendor
@with_and_without_limit
def test_calls_that_time_out_may_have_been_billed_in_full(guarded, provider, vendor, limited):
    spans = guarded(CAP % "process")
    provider.always(Reply(delay_seconds=2))
    model = model_of(provider, vendor, limited, timeout=0.05)
    for _ in range(20):
        with pytest.raises(Exception) as caught:
            model.invoke("hi")
    assert isinstance(caught.value, BudgetExceeded)
    provider.wait_until_idle()
    assert provider.bill_usd <= Decimal("0.10")
    assert spans.calls()[0]["spendfuse.cost.source"] == "estimated"


async def test_a_cancelled_call_keeps_its_hold(guarded, provider):
    spans = guarded(CAP % "process")
    provider.always(Reply(delay_seconds=5))
    task = asyncio.create_task(provider.chat(max_tokens=5000).ainvoke("hi"))
    await asyncio.to_thread(provider.wait_for_requests, 1)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert spans.of("spendfuse.outcome") == ["cancelled"]
    assert spendfuse.remaining()["usd"] <= Decimal("0.05")


@every_vendor
async def test_with_ample_budget_requests_go_at_once_and_unchanged(guarded, provider, vendor):
    model = model_of(provider, vendor, limited=False)
    await model.ainvoke("hi")
    guarded("rules: [{name: cap, per: process, limit: {usd: 1000}}]")
    together = threading.Barrier(8)

    def reply(_request):
        together.wait(30)
        return Reply(tokens=5)

    provider.always(reply)
    await asyncio.gather(*(model.ainvoke("hi") for _ in range(8)))
    assert all(request.body == provider.requests[0].body for request in provider.requests)


@pytest.mark.parametrize(("vendor", "cap"), [("openai", 0.30), ("anthropic", 0.36)])
def test_a_long_prompt_is_sent_under_a_cap_a_little_over_twice_its_cost(
    guarded, provider, vendor, cap
):
    guarded(f"rules: [{{name: cap, per: run, limit: {{usd: {cap}}}}}]")
    provider.always(Reply(tokens=100))
    model_of(provider, vendor, limited=False).invoke(prose(50_000))
    assert provider.input_tokens >= 50_000


def test_ten_calls_of_30_cents_under_a_dollar_let_three_finish(guarded, provider):
    guarded("rules: [{name: cap, per: run, limit: {usd: 1}}]")
    provider.always(Reply(tokens=20_000, delay_seconds=0.02))
    model = provider.chat("anthropic", max_tokens=20_000, timeout=60)
    safely = model.with_fallbacks([RunnableLambda(lambda _: None)])
    replies = RunnableParallel({str(n): safely for n in range(10)}).invoke("hi")
    assert sum(reply is not None for reply in replies.values()) == 3
    assert provider.bill_usd <= 1


def test_a_paid_fallback_is_refused_when_the_cap_is_spent(guarded, provider):
    guarded("""
        rules: [{name: cap, per: process, limit: {usd: 0}}]
        prices: {free: {input: 0, output: 0}}
    """)
    provider.script(Reply(status=500))
    provider.rates["free"] = (0, 0, 0)
    with pytest.raises(Exception, match="scripted error"):
        provider.chat(model="free").with_fallbacks([provider.chat()]).invoke("hi")
    assert [request.model for request in provider.requests] == ["free"]


def test_a_cheaper_fallback_that_fits_still_runs(guarded, provider):
    guarded("rules: [{name: cap, per: run, limit: {usd: 0.002}}]")
    provider.chat().with_fallbacks([provider.chat(model="gpt-4o-mini")]).invoke("hi")
    assert [request.model for request in provider.requests] == ["gpt-4o-mini"]


def test_an_unknown_model_is_refused_before_its_first_call(guarded, provider):
    guarded(CAP % "run")
    with pytest.raises(BudgetExceeded, match=r'prices: \{"house-model"') as caught:
        provider.chat(model="house-model").invoke("hi")
    assert caught.value.cause == "unpriced"
    assert not provider.requests


def test_a_limit_that_the_provider_finds_too_high_is_taken_off(guarded, provider):
    spans = guarded(CAP % "run")
    provider.always(Reply(tokens=100, max_output_tokens=4096))
    provider.chat().invoke("hi")
    assert [request.status for request in provider.requests] == [400, 200]
    assert spans.nano_usd() == provider.bill_nano_usd


def test_embeddings_are_limited_too(guarded, provider):
    spans = guarded("rules: [{name: cap, per: process, limit: {tokens: 1000}}]")
    embeddings = provider.embeddings()
    with pytest.raises(BudgetExceeded):
        for _ in range(20):
            embeddings.embed_documents([prose(50), prose(50)])
    assert 700 <= provider.input_tokens <= 1000
    assert spans.nano_usd() == provider.bill_nano_usd > 0


def test_completion_models_are_limited_too(guarded, provider):
    spans = guarded("rules: [{name: cap, per: process, limit: {output_tokens: 2000}}]")
    model = provider.completions()
    with pytest.raises(BudgetExceeded):
        for _ in range(20):
            model.batch(["one", "two"])
            list(model.stream("three"))
    assert 1500 <= provider.output_tokens <= 2000
    assert spans.nano_usd() == provider.bill_nano_usd


def test_a_call_inside_its_own_stream_is_refused_instead_of_waiting(guarded, provider):
    guarded(CAP % "process")
    provider.always(Reply(endless=True))
    model = provider.chat()
    with pytest.raises(BudgetExceeded, match=r"can't end until this one.*output_tokens") as caught:
        for _ in model.stream("hi"):
            model.invoke("and meanwhile")
    assert caught.value.cause == "busy"


@pytest.mark.parametrize("piped", [False, True])
async def test_the_same_in_a_task(guarded, provider, piped):
    guarded(CAP % "process")
    provider.always(Reply(endless=True))
    model = provider.chat() | StrOutputParser() if piped else provider.chat()
    async with contextlib.aclosing(model.astream("hi")) as chunks:
        await anext(chunks)
        provider.always(Reply(tokens=1))
        with pytest.raises(BudgetExceeded, match="can't end until this one"):
            await model.ainvoke("and meanwhile")


async def test_a_sync_call_on_the_loop_that_holds_the_money_is_refused(guarded, provider):
    guarded(CAP % "process")
    provider.always(Reply(delay_seconds=5))
    model = provider.chat()
    task = asyncio.create_task(model.ainvoke("hi"))
    await asyncio.to_thread(provider.wait_for_requests, 1)
    with pytest.raises(BudgetExceeded, match="can't end until this one"):
        model.invoke("blocking")
    task.cancel()


async def test_another_readers_slow_stream_is_waited_for(guarded, provider):
    guarded(CAP % "process")
    provider.always(Reply(tokens=20))
    model, reading = provider.chat(), asyncio.Event()

    async def read_slowly():
        async for _ in model.astream("hi"):
            if not reading.is_set():
                reading.set()
                await asyncio.sleep(0.5)

    reader = asyncio.create_task(read_slowly())
    await reading.wait()
    assert (await model.ainvoke("my turn")).text
    await reader


def test_a_wait_in_which_nothing_moves_ends(guarded, provider):
    guarded("rules: [{name: cap, per: process, limit: {usd: 0.10}, max_wait: 0.2s}]")
    provider.always(Reply(endless=True))
    model = provider.chat()
    with contextlib.closing(model.stream("hi")) as chunks, ThreadPoolExecutor() as pool:
        next(chunks)
        assert pool.submit(model.invoke, "hi").exception().cause == "busy"


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_stream_that_a_failed_sibling_left_unread_frees_its_money(
    guarded, provider, is_async
):
    guarded(CAP % "run")
    provider.script(Reply(endless=True, chunk_seconds=0.05))
    provider.always(Reply(tokens=10))
    model = provider.chat()

    def fail(_):
        provider.wait_for_requests(1)
        raise ValueError("a sibling's bug")

    def reader(step):
        async def aread(value):
            return await drain(step.astream(value))

        return RunnableLambda(lambda value: list(step.stream(value)), aread)

    chain = reader(RunnableParallel(a=model, b=fail)).with_fallbacks([model])
    assert (await chain.ainvoke("hi") if is_async else chain.invoke("hi")).text
    assert provider.requests[0].closed_at
