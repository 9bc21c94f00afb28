"""The usage that LangChain reports is read without its known distortions."""

import pytest
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from spendfuse.langchain.reported import read_chunks, read_result
from spendfuse.pricing.usage import Usage
from tests.support.canned import (
    CannedServer,
    chat,
    chunk,
    claude_body,
    claude_events,
    events,
    tokens,
    whole,
)
from tests.support.provider_clients import ON_OLDEST_LANGCHAIN

HELLO = [HumanMessage("Hello")]


@pytest.fixture(scope="module")
def server():
    with CannedServer() as canned:
        yield canned


def metadata(input_tokens, output_tokens, **details):
    counts = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    return counts | {"total_tokens": input_tokens + output_tokens, "input_token_details": details}


def chunks(*reports):
    return [ChatGenerationChunk(message=AIMessageChunk("", usage_metadata=r)) for r in reports]


def test_candidates_are_counted_once(server):
    model = server.client("openai", chat(tokens(100, 30), n=3, finish="length"), n=3)
    reading = read_result(model._generate(HELLO))
    assert (reading.usage, reading.model, reading.hit_limit) == (Usage(100, 30), "gpt-4o", True)


@pytest.mark.skipif(ON_OLDEST_LANGCHAIN, reason="langchain-openai 1.0 itself fails on this reply")
def test_a_tiers_renamed_counts(server):
    usage = tokens(100, 1, prompt_tokens_details={"cached_tokens": 40, "cache_write_tokens": 20})
    reading = read_result(
        server.client("openai", chat(usage, service_tier="flex"))._generate(HELLO)
    )
    assert (reading.usage, reading.tier) == (Usage(100, 1, 40, 20), "flex")


def test_claudes_cache_writes_by_lifetime(server):
    usage = {"input_tokens": 5, "output_tokens": 1, "cache_creation_input_tokens": 30}
    usage["cache_creation"] = {"ephemeral_5m_input_tokens": 10, "ephemeral_1h_input_tokens": 20}
    reading = read_result(server.client("anthropic", whole(claude_body(usage)))._generate(HELLO))
    assert reading.usage == Usage(35, 1, 0, 30, details={"cache_write_1h_tokens": 20})


def test_claudes_stream(server):
    usage = {"input_tokens": 5, "output_tokens": 9, "cache_read_input_tokens": 1000}
    model = server.client("anthropic", events(*claude_events(usage, usage)))
    assert read_chunks(list(model._stream(HELLO))).usage == Usage(1005, 9, 1000)


def test_running_totals_are_not_added_up(server):
    answer = events(*(chunk("a", tokens(10, count)) for count in (1, 2, 3)), done=True)
    assert read_chunks(list(server.client("openai", answer)._stream(HELLO))).usage == Usage(10, 3)


def test_increments_are_added_up_and_a_chunk_given_twice_counts_once():
    first, last = chunks(metadata(10, 1), metadata(0, 2))
    assert read_chunks([first, last, last]).usage == Usage(10, 3)


def test_repeated_cache_counts_are_not_added_up():
    repeated = chunks(metadata(1205, 1, cache_read=1000), metadata(0, 8, cache_read=1000))
    assert read_chunks(repeated).usage == Usage(1205, 9, 1000)


def test_a_completion_model(provider):
    reading = read_result(provider.completions(max_tokens=7)._generate(["Hello", "there"]))
    assert reading.usage == Usage(provider.input_tokens, provider.output_tokens)


@pytest.mark.parametrize("report", [None, metadata(0, 0), metadata(-5, 3), metadata(10**14, 1)])
def test_senseless_usage_is_no_usage(report):
    result = ChatResult(
        generations=[ChatGeneration(message=AIMessage("Hi", usage_metadata=report))]
    )
    assert read_result(result).usage is None
    assert not read_chunks(chunks(report)).complete
