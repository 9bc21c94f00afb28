"""Wrong costs that users of other tracers and gateways have met, through real clients."""

import pytest
from pydantic import BaseModel

from tests.support import canned
from tests.support.canned import (
    CannedServer,
    chat,
    chat_stream,
    chunk,
    claude_body,
    claude_events,
    events,
    tokens,
    whole,
)
from tests.support.provider_clients import ON_OLDEST_LANGCHAIN

ARN = "arn:aws:bedrock:eu-west-1:000000000000:application-inference-profile/abc"
HAIKU = "us.anthropic.claude-3-haiku-20240307-v1:0"
ATTRIBUTES = {
    "input": "gen_ai.usage.input_tokens",
    "output": "gen_ai.usage.output_tokens",
    "cache_read": "gen_ai.usage.cache_read.input_tokens",
    "cache_write": "gen_ai.usage.cache_write.input_tokens",
    "reasoning": "gen_ai.usage.reasoning.output_tokens",
    "model": "gen_ai.response.model",
    "nano_usd": "spendfuse.cost.nano_usd",
    "source": "spendfuse.cost.source",
}


@pytest.fixture
def server():
    with CannedServer() as canned_server:
        yield canned_server


def assert_one_call(spans, **expected):
    (call,) = spans.calls()
    assert {name: call.get(ATTRIBUTES[name]) for name in expected} == expected


def cached(read, write=0):
    return {"prompt_tokens_details": {"cached_tokens": read, "cache_write_tokens": write}}


def claude_usage(uncached, read, write):
    cache = {"cache_read_input_tokens": read, "cache_creation_input_tokens": write}
    return {"input_tokens": uncached, "output_tokens": 10} | cache


def only_when_asked(request):
    asked = request.get("stream_options", {}).get("include_usage")
    return chat_stream(tokens(10, 20) if asked else None)


GEMINI_THINKING = {
    "promptTokenCount": 7477,
    "candidatesTokenCount": 2060,
    "thoughtsTokenCount": 1939,
    "totalTokenCount": 11476,
}
MINI_FINISH = {"finish": "stop", "model": "gpt-4o-mini"}

# The client, its options, the provider's answer, and what the span must say.
CASES = {
    "usage only when asked": (
        *("azure", {"stream_usage": False}, only_when_asked),
        {"input": 10, "output": 20, "nano_usd": 225_000, "source": "list"},
    ),
    "cache counts in both events": (
        *("anthropic", {}, events(*claude_events(*[claude_usage(5, 1000, 200)] * 2))),
        {"input": 1205, "cache_read": 1000, "cache_write": 200},
    ),
    "cache parts above the input": (
        *("openai", {}, chat(tokens(100, 10, **cached(400)))),
        {"nano_usd": 850_000, "source": "estimated"},
    ),
    "running totals": (
        *("openai", {}, events(*(chunk("a", tokens(10, n)) for n in (1, 2, 3)), done=True)),
        {"input": 10, "output": 3, "source": "list"},
    ),
    "cache counts are in the total once": (
        *("anthropic", {}, whole(claude_body(claude_usage(1, 37324, 369)))),
        {"input": 37694, "cache_read": 37324, "cache_write": 369},
    ),
    "cached tokens at their own rate": (
        *("openai", {}, chat(tokens(62394, 214, **cached(60024)))),
        {"nano_usd": 83_095_000},
    ),
    "fresh tokens are not free": (
        *("anthropic", {}, whole(claude_body(claude_usage(19, 39000, 0)))),
        {"input": 39019, "nano_usd": 19 * 3000 + 39000 * 300 + 10 * 15000},
    ),
    "thinking is output": (
        *("gemini", {}, whole(canned.gemini_body(GEMINI_THINKING))),
        {"output": 3999, "reasoning": 1939},
    ),
    "a tier is not a part of the count": (
        *("openai", {}, chat(tokens(13, 1), "gpt-5", service_tier="priority")),
        {"input": 13, "output": 1, "nano_usd": 13 * 2500 + 20_000},
    ),
    "cache writes on flex": (
        *("openai", {}, chat(tokens(100, 1, **cached(40, 20)), "gpt-5", service_tier="flex")),
        {"input": 100, "cache_read": 40, "cache_write": 20},
    ),
    "flex rates": (
        *("openai", {}, chat(tokens(1000, 1000), "o4-mini", service_tier="flex")),
        {"nano_usd": 2_750_000, "source": "list"},
    ),
    "a region's prefix": (
        *("converse", {"model": HAIKU}, canned.converse(1000, 1000)),
        {"nano_usd": 1_500_000},
    ),
    "an ARN that names no model": (
        *("converse", {"model": ARN, "base_model": "x", "provider": "anthropic"}),
        canned.converse(1000, 100),
        {"nano_usd": None, "source": "unpriced"},
    ),
    "a router's bill on a chunk with no choices": (
        *("openrouter", {}, chat_stream(tokens(100, 50, cost=0.000075))),
        {"nano_usd": 75_000, "source": "provider"},
    ),
    "two finishing chunks": (
        *("openai", {}, events(chunk("a", **MINI_FINISH), chunk("", tokens(1, 1), **MINI_FINISH))),
        {"model": "gpt-4o-mini", "nano_usd": 750},
    ),
    "several candidates": (
        *("openai", {"n": 3}, chat(tokens(100, 30), n=3)),
        {"input": 100, "output": 30},
    ),
    "an unknown model": (
        *("openai", {"model": "house"}, chat(tokens(100, 30), "house")),
        {"input": 100, "nano_usd": None, "source": "unpriced"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_span_has_the_right_figures(guarded, server, case):
    if ON_OLDEST_LANGCHAIN and ("tier" in case or "flex" in case):
        pytest.skip("langchain-openai 1.0 itself fails on a tier with no token details")
    name, options, answer, expected = CASES[case]
    spans, model = guarded(), server.client(name, answer, **options)
    if callable(answer) or "stream" in answer.content_type:
        list(model.stream("Hello"))
    else:
        model.invoke("Hello")
    assert_one_call(spans, **expected)


@pytest.mark.parametrize("usage", [None, tokens(0, 0), tokens(-1, -1), tokens(10**15, 1)], ids=str)
def test_missing_or_senseless_usage_is_estimated(guarded, server, usage):
    spans, model = guarded(), server.client("openai", chat(usage), chat_stream(usage))
    model.invoke("Hello")
    list(model.stream("Hello"))
    assert spans.of("spendfuse.cost.source") == ["estimated"] * 2
    assert all(0 < cost < 10**8 for cost in spans.of("spendfuse.cost.nano_usd"))


def test_a_deployment_is_priced_as_its_model_not_its_family(guarded, server):
    spans = guarded("prices: {GPT4-TURBO: {like: gpt-4-turbo}}")
    answer = chat(tokens(1000, 0), "gpt-4")
    server.client("azure", answer, azure_deployment="GPT4-TURBO").invoke("Hello")
    assert_one_call(spans, nano_usd=10_000_000, source="list")


def test_an_arn_is_priced_as_the_model_that_it_is_mapped_to(guarded, server):
    spans = guarded(f'prices: {{"{ARN}": {{like: "{HAIKU}"}}}}')
    options = {"model": ARN, "base_model": "x", "provider": "anthropic"}
    server.client("converse", canned.converse(1000, 100), **options).invoke("Hello")
    assert_one_call(spans, nano_usd=375_000, source="list")


def test_a_stream_that_is_dropped_early_is_still_counted(guarded, server):
    answer = canned.converse_stream(45, 511, texts=["word "] * 20)
    spans, model = guarded(), server.client("converse", answer.stalling_after(10), answer)
    stream = model.stream("Hello")
    for _ in range(5):
        next(stream)
    stream.close()
    assert_one_call(spans, source="estimated")
    assert spans.nano_usd() > 0
    assert server.hung_up.wait(30)

    spans.clear()
    list(model.stream("Hello"))
    assert_one_call(spans, nano_usd=8_580_000, source="list")


def test_embeddings_are_counted(guarded, server):
    body = {"data": [{"index": 0, "embedding": [0.1]}], "usage": {"prompt_tokens": 2}}
    spans = guarded()
    server.client("embeddings", whole(body)).embed_query("Hello")
    assert_one_call(spans, input=2, nano_usd=40, source="list")


def test_structured_output_that_fails_after_it_was_billed(guarded, server):
    class Verdict(BaseModel):
        guilty: bool

    spans, model = guarded(), server.client("openai", chat(tokens(100, 30), content="not JSON"))
    with pytest.raises(Exception, match="JSON"):
        model.with_structured_output(Verdict).invoke("Hello")
    assert_one_call(spans, nano_usd=550_000, source="list")


@pytest.mark.parametrize("streamed", [False, True])
def test_a_completion_model_costs_what_the_provider_bills(guarded, provider, streamed):
    spans, model = guarded(), provider.completions(max_tokens=20)
    list(model.stream("Hello")) if streamed else model.invoke("Hello")
    assert_one_call(spans, nano_usd=provider.bill_nano_usd, source="list")
