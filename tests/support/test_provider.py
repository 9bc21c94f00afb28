"""The loopback provider is the judge of every cap, so its bill is checked against real clients."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from tests.support.provider import VENDORS, Reply, prose

each_vendor = pytest.mark.parametrize("vendor", VENDORS)


def streamed(llm, prompt="hi"):
    first, *rest = llm.stream(prompt)
    return first + rest


@each_vendor
def test_a_default_call_costs_about_a_cent_and_a_half_plain_or_streamed(provider, vendor):
    llm = provider.chat(vendor, **({"stream_usage": True} if vendor == "openai" else {}))
    replies = [llm.invoke(prose(10)), streamed(llm, prose(10))]

    assert replies[0].text == replies[1].text
    for reply, request in zip(replies, provider.requests, strict=True):
        assert reply.usage_metadata["input_tokens"] == request.input_tokens == 10
        assert reply.usage_metadata["output_tokens"] == request.output_tokens
    assert Decimal("0.030") < provider.bill_usd < Decimal("0.0301")


@each_vendor
def test_an_output_limit_ends_even_an_endless_reply(provider, vendor):
    provider.always(Reply(endless=True))
    llm = provider.chat(vendor, max_tokens=25)

    for reply in (llm.invoke("hi"), streamed(llm)):
        metadata = reply.response_metadata
        reason = metadata.get("finish_reason") or metadata["stop_reason"]
        assert reason in ("length", "max_tokens", "MAX_TOKENS")
        assert reply.text == prose(25)
    assert provider.output_tokens == 50


@each_vendor
def test_tool_calls_arrive_plain_or_streamed(provider, vendor):
    provider.always(Reply(tool_calls=[("search", {"query": "socks"})]))
    llm = provider.chat(vendor)

    for reply in (llm.invoke("hi"), streamed(llm)):
        assert [(call["name"], call["args"]) for call in reply.tool_calls] == [
            ("search", {"query": "socks"})
        ]


@each_vendor
def test_a_limit_above_the_models_is_rejected_and_free(provider, vendor):
    provider.always(Reply(max_output_tokens=100))

    with pytest.raises(Exception, match="101"):
        provider.chat(vendor, max_tokens=101).invoke("hi")
    assert provider.bill_nano_usd == 0


def test_a_stream_is_billed_until_the_client_closes_it(provider):
    provider.always(Reply(stall_after_chunks=3))
    stream = provider.chat().stream("hi")
    for _ in range(4):  # the first chunk only names the role
        next(stream)
    stream.close()
    provider.wait_until_idle()

    assert provider.output_tokens == 30
    assert provider.requests[0].closed_at is not None


@each_vendor
async def test_keep_alives_hold_a_stalled_stream_open(provider, vendor):
    provider.always(Reply(stall_after_chunks=1))
    stream = provider.chat(vendor).astream("hi")
    while not (await anext(stream)).text:
        pass

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(stream), 0.2)
    assert provider.output_tokens == 10


def test_a_call_that_times_out_is_billed_in_full(provider):
    provider.always(Reply(delay_seconds=60))

    with pytest.raises(Exception, match="timed out"):
        provider.chat(timeout=0.3).invoke("hi")
    provider.wait_for_requests(1)
    provider.wait_until_idle()
    assert provider.output_tokens == 1_500


def test_the_sdk_retries_scripted_errors(provider):
    provider.script(Reply(status=429), Reply(status=500))
    provider.chat(max_retries=2).invoke("hi")

    assert [request.status for request in provider.requests] == [429, 500, 200]
    assert provider.output_tokens == 1_500


def test_peak_concurrency_counts_overlapping_requests(provider):
    provider.always(lambda _: provider.wait_for_requests(3) or Reply())
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(provider.chat().invoke, "abc"))

    assert provider.peak_concurrency == 3


def test_completions_and_embeddings_are_billed(provider):
    llm = provider.completions(max_tokens=5)

    assert llm.invoke("hi") == "".join(llm.stream("hi")) == prose(5)
    assert len(provider.embeddings().embed_documents(["a b", "c"])) == 2
    assert provider.bill_nano_usd == 2 * (1_500 + 5 * 2_000) + 3 * 20
