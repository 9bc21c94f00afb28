"""An exchange sees each retry, and can really close what is open."""

import asyncio
import socket
import threading

import httpx2
import pytest
from langchain_core.messages import HumanMessage

from spendfuse.pricing.usage import Usage
from tests.support import canned
from tests.support.canned import (
    PLAIN_WAYS,
    Answer,
    RecordingGate,
    Refused,
    call,
    chat,
    chat_stream,
    tokens,
    watched,
    whole,
)

COUNTS = {"input_tokens": 10, "output_tokens": 20}
GEMINI_CHUNK = canned.gemini_body({"promptTokenCount": 10}, finish=None)
CLAUDE_EVENTS = canned.claude_events(COUNTS, COUNTS)
BUSY = whole({"error": {"message": "busy", "code": 503}, "message": "busy"}, 503)
DROPPED = Answer([])
SILENT = Answer([], stalls=True)
PLAIN = {
    "openai": chat(tokens(10, 20)),
    "groq": chat(tokens(10, 20)),
    "anthropic": whole(canned.claude_body(COUNTS)),
    "gemini": whole(canned.gemini_body({"promptTokenCount": 10, "candidatesTokenCount": 20})),
    "converse": canned.converse(10, 20),
}
STALLING = dict.fromkeys(
    ("openai", "groq", "mistral", "openrouter"), chat_stream(tokens(10, 20)).stalling_after(2)
) | {
    "anthropic": canned.events(*CLAUDE_EVENTS).stalling_after(3),
    "gemini": canned.events(GEMINI_CHUNK, GEMINI_CHUNK).stalling_after(2),
    "converse": canned.converse_stream(10, 20).stalling_after(2),
    "invoke": canned.invoke_events(*CLAUDE_EVENTS).stalling_after(3),
}
DEADLINE_SECONDS = 30


@pytest.mark.parametrize("way", PLAIN_WAYS)
@pytest.mark.parametrize("name", ["openai", "anthropic", "groq"])
async def test_each_retry_passes_the_gate(server, name, way):
    gate = RecordingGate()
    with watched(gate) as exchange:
        await call(server.client(name, BUSY, BUSY, PLAIN[name], max_retries=2), way)
    assert (gate.retries, exchange.requests) == (["rejected", "rejected"], 3)
    assert (exchange.fate, exchange.reading().usage) == ("accepted", Usage(10, 20))


@pytest.mark.parametrize("way", PLAIN_WAYS)
@pytest.mark.parametrize("name", PLAIN)
async def test_a_refused_retry_is_not_sent_and_passes_through_the_sdk(server, name, way):
    model, messages = server.client(name, BUSY, max_retries=3), [HumanMessage("Hello")]
    # Where a guarded call catches it: `ainvoke` itself can't pass a BaseException on.
    with watched(RecordingGate(refuses=True)) as exchange, pytest.raises(Refused):
        model._generate(messages) if way == "invoke" else await model._agenerate(messages)
    assert (len(server.bodies), exchange.requests, exchange.fate) == (1, 1, "rejected")
    assert exchange.reading() is None


def test_a_request_that_got_no_answer_may_have_been_billed(server):
    gate = RecordingGate()
    with watched(gate) as exchange, pytest.raises(Exception, match="Connection"):
        server.client("openai", DROPPED, max_retries=1).invoke("Hello")
    assert (gate.retries, exchange.fate) == (["unknown"], "unknown")


@pytest.mark.parametrize("name", ["openai", "converse"])
def test_a_request_that_never_connected_was_not_sent(name):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        model = canned.client(name, f"http://127.0.0.1:{deaf.getsockname()[1]}", max_retries=0)
        with watched() as exchange, pytest.raises(Exception, match=r"(?i)connect"):
            model.invoke("Hello")
    assert exchange.fate == "unsent"


def test_a_redirect_is_not_a_retry(server):
    moved = whole({}, 307, Location=f"{server.url}/v2/chat/completions")
    with watched(RecordingGate(refuses=True)) as exchange:
        server.client("openai", moved, PLAIN["openai"]).invoke("Hello")
    assert (exchange.requests, exchange.reading().usage) == (1, Usage(10, 20))


def test_other_traffic_and_later_calls_are_left_alone(server):
    model = server.client("openai", PLAIN["openai"])
    with watched() as exchange:
        httpx2.post(f"{server.url}/oauth/token", json={})
        exchange.close()
        model.invoke("Hello")
    assert (exchange.requests, exchange.fate, exchange.reading()) == (0, "unsent", None)


@pytest.mark.parametrize("name", STALLING)
def test_closing_a_stream_hangs_up(server, name):
    with watched() as exchange:
        stream = server.client(name, STALLING[name]).stream("Hello")
        next(stream)
    exchange.close()
    assert server.hung_up.wait(DEADLINE_SECONDS)
    assert not exchange.reading().complete


@pytest.mark.parametrize("awaited", [True, False])
@pytest.mark.parametrize("name", STALLING)
async def test_closing_an_async_stream_hangs_up(server, name, awaited):
    with watched() as exchange:
        stream = server.client(name, STALLING[name]).astream("Hello")
        await anext(stream)
    if awaited:
        await exchange.aclose()
    else:
        exchange.close()
    assert await asyncio.to_thread(server.hung_up.wait, DEADLINE_SECONDS)
    await stream.aclose()


@pytest.mark.parametrize("name", STALLING)
async def test_aborting_wakes_a_stalled_read(server, name):
    model = server.client(name, max_retries=2)
    for way, answer in (
        ("stream", STALLING[name]),
        ("astream", STALLING[name]),
        ("invoke", SILENT),
    ):
        server.answers, server.bodies = [answer], []
        server.stalled.clear()
        server.hung_up.clear()
        with watched() as exchange, pytest.raises(Refused):
            threading.Thread(target=abort_once_stalled, args=(server, exchange)).start()
            await call(model, way)
        assert await asyncio.to_thread(server.hung_up.wait, DEADLINE_SECONDS), way
        assert len(server.bodies) == 1


def abort_once_stalled(server, exchange):
    server.stalled.wait(DEADLINE_SECONDS)
    exchange.abort(Refused())


def test_aborting_a_finished_call_spares_its_connection(server):
    model = server.client("openai", PLAIN["openai"], chat_stream(tokens(1, 2)).stalling_after(2))
    with watched() as first:
        model.invoke("Hello")
    with watched() as second:
        stream = model.stream("Hello")
        next(stream)
    first.abort(Refused())
    first.close()
    assert next(stream).content == "!"
    assert not server.hung_up.wait(0.1)
    second.close()
