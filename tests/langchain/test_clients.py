"""What `describe` says of a request, and what a changed copy does, judged by what is sent."""

import re
from contextlib import suppress

import pytest
from langchain_core.language_models import GenericFakeChatModel

from spendfuse.langchain.clients import (
    describe,
    rejected_output_limit,
    with_model,
    with_output_limit,
)
from spendfuse.pricing.book import PriceBook
from spendfuse.rules.model import RuleSet
from tests.support.canned import CLAUDE_ON_BEDROCK, CannedServer, client, whole
from tests.support.provider import VENDORS, Reply
from tests.support.provider_clients import ON_OLDEST_LANGCHAIN

needs_profiles = pytest.mark.skipif(ON_OLDEST_LANGCHAIN, reason="LangChain 1.0 ships no profiles")

BOOK = PriceBook(RuleSet())
SENT_LIMIT = re.compile(r"'max_?(?:completion_|output_?)?tokens': (\d+)", re.I)
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(scope="module")
def server():
    with CannedServer() as canned:
        yield canned


def sent(server, model, kwargs):
    server.answers, server.bodies = [whole({"error": {"message": "enough"}}, 400)], []
    with suppress(Exception):
        model.invoke("Hello", **kwargs)
    return server.bodies[0]


def sent_limits(server, model, kwargs):
    return [int(limit) for limit in SENT_LIMIT.findall(repr(sent(server, model, kwargs)))]


PLAIN = ("openai", "responses", "azure", "gemini", "converse", "groq", "mistral", "deepseek", "xai")
REQUESTS = [
    *((name, {}, {}) for name in (*PLAIN, "openrouter", "anthropic", "completions", "gemini-llm")),
    *((name, {"max_tokens": 900}, {}) for name in (*PLAIN, "openrouter", "invoke", "gemini-llm")),
    *(
        (name, {"max_tokens": own}, {key: bound})
        for own, bound in ((900, 4000), (4000, 900))
        for name, key in (
            *((name, "max_tokens") for name in PLAIN if name not in ("gemini", "azure")),
            *(
                (name, "max_tokens")
                for name in ("anthropic", "invoke", "completions", "openrouter")
            ),
            ("openai", "max_completion_tokens"),
            ("responses", "max_output_tokens"),
            ("gemini", "max_output_tokens"),
            ("converse", "maxTokens"),
        )
    ),
    ("openai", {"max_tokens": 900}, {"max_tokens": None}),
    ("openai", {"extra_body": {"max_tokens": 900}}, {}),
    ("responses", {"model_kwargs": {"max_output_tokens": 900}}, {}),
    ("groq", {"model_kwargs": {"max_completion_tokens": 900}}, {}),
    ("openrouter", {"max_completion_tokens": 900}, {}),
    ("gemini", {"max_tokens": 900}, {"generation_config": {"max_output_tokens": 4000}}),
    ("converse", {"max_tokens": 900}, {"inference_config": {"maxTokens": 4000}}),
    ("converse", {"max_tokens": 900}, {"inferenceConfig": {"temperature": 0}}),
    ("invoke", {"max_tokens": 900, "beta_use_converse_api": True}, {"max_tokens": 4000}),
]


@pytest.mark.parametrize(("name", "options", "kwargs"), REQUESTS, ids=str)
def test_the_limit_described_is_the_one_sent_and_a_copy_lowers_it(server, name, options, kwargs):
    model = server.client(name, **options)
    assert sent_limits(server, *with_output_limit(model, kwargs, 200)) == [200]
    limit = describe(model, kwargs, BOOK).output_limit
    assert sent_limits(server, model, kwargs) == ([limit] if limit else [])


def test_a_copy_never_raises_the_limit(server):
    model = server.client("openai", max_tokens=100)
    assert sent_limits(server, *with_output_limit(model, {}, 300)) == [100]


@pytest.mark.parametrize(
    "url", ["https://api.deepseek.com/v1", "https://api.z.ai/api/paas/v4", "http://gpu:11434/v1"]
)
def test_a_server_behind_openais_client_gets_the_spelling_that_it_knows(url, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    for model in (client("openai", url, max_tokens=900), client("openai", None, max_tokens=900)):
        assert describe(model, {}, BOOK).output_limit is None  # as sent, it is ignored
        copy, kwargs = with_output_limit(model, {}, 300)
        assert kwargs == {"extra_body": {"max_tokens": 300}}
        assert describe(copy, kwargs, BOOK).output_limit == 300


def test_the_responses_api_has_one_spelling_on_every_server():
    copy, kwargs = with_output_limit(client("responses", "https://api.deepseek.com"), {}, 300)
    payload = copy._get_request_payload("Hello", **kwargs)
    assert (payload["max_output_tokens"], payload.get("extra_body")) == (300, None)


def test_a_class_is_not_free_because_of_its_name():
    class LocalLLM(GenericFakeChatModel):
        model_name: str = "gpt-4o"

    assert describe(LocalLLM(messages=iter(())), {}, BOOK).provider == "openai"


def test_a_client_that_we_do_not_know():
    class ChatHouse(GenericFakeChatModel):
        model_name: str = "gpt-4o"
        max_tokens: int | None = None

    bare = GenericFakeChatModel(messages=iter(()))
    assert with_output_limit(bare, {}, 300) is None
    assert describe(bare, {}, BOOK).model == "generic-fake-chat-model"
    found = describe(*with_output_limit(ChatHouse(messages=iter(())), {}, 300), BOOK)
    assert (found.provider, found.model, found.output_limit) == ("openai", "gpt-4o", 300)
    assert found.max_output_tokens == 128_000


@pytest.mark.parametrize(
    ("name", "provider", "stand_in"),
    [
        ("openai", "openai", "gpt-4o-mini"),
        ("responses", "openai", "gpt-5-nano"),
        ("azure", "azure", "gpt-4o-mini"),
        ("anthropic", "anthropic", "claude-haiku-4-5"),
        ("gemini", "google", "gemini-2.5-flash-lite"),
        ("gemini-llm", "google", "gemini-2.5-flash-lite"),
        ("converse", "aws", "us.amazon.nova-micro-v1"),
        ("groq", "groq", "llama-3.1-8b-instant"),
        ("mistral", "mistral", "mistral-tiny"),
        ("xai", "x-ai", "grok-3-mini"),
        ("openrouter", "openrouter", "openai/gpt-4o-mini"),
    ],
)
def test_a_copy_calls_the_stand_in_and_the_model_is_left_as_it_was(
    server, name, provider, stand_in
):
    def target(model, kwargs):
        body = sent(server, model, kwargs)
        named_in_path = name.startswith(("azure", "gemini", "converse"))
        return server.paths[-1] if named_in_path else body["model"]

    model = server.client(name)
    copy, kwargs = with_model(model, {"model": "bound-model"}, stand_in)
    assert stand_in in target(copy, kwargs)
    assert stand_in not in target(model, {})
    found = describe(copy, kwargs, BOOK)
    assert (found.provider, found.model) == (provider, stand_in)


@pytest.mark.parametrize(
    ("stand_in", "maker"),
    [
        ("us.amazon.nova-micro-v1:0", "amazon"),
        ("zai.glm-4.7-flash", "zai"),
        (CLAUDE_ON_BEDROCK, "anthropic"),
    ],
)
def test_a_stand_in_on_bedrock_is_spoken_to_as_its_maker_expects(server, stand_in, maker):
    assert with_model(server.client("converse"), {}, stand_in)[0].provider == maker


@pytest.mark.parametrize("on_the_model", [True, False])
def test_a_model_named_in_the_extra_body_is_the_one_billed_and_replaced(server, on_the_model):
    extra = {"extra_body": {"model": "o1-pro"}}
    options, kwargs = (extra, {}) if on_the_model else ({}, extra)
    model = server.client("openai", **options)
    assert sent(server, *with_model(model, kwargs, "gpt-4o-mini"))["model"] == "gpt-4o-mini"
    assert describe(model, kwargs, BOOK).model == sent(server, model, kwargs)["model"] == "o1-pro"


@needs_profiles
def test_a_stand_in_is_not_sent_what_it_would_refuse(server):
    thinker = server.client("openai", model="gpt-5", reasoning_effort="high", max_tokens=100_000)
    body = sent(server, *with_model(thinker, {"verbosity": "low"}, "gpt-4o-mini"))
    assert body.keys() == {"messages", "model", "stream", "max_completion_tokens"}
    assert body["max_completion_tokens"] == 16_384

    options = {"model": "claude-opus-4-8", "effort": "high", "thinking": {"type": "adaptive"}}
    body = sent(server, *with_model(server.client("anthropic", **options), {}, "claude-haiku-4-5"))
    assert body.keys() == {"messages", "model", "max_tokens"}


@pytest.mark.parametrize(
    ("name", "options", "kwargs", "expected"),
    [
        ("openai", {"n": 3, "service_tier": "priority"}, {}, {"n": 3, "tier": "priority"}),
        ("openai", {}, {}, {"server_tools": 0}),
        pytest.param("openai", {}, {}, {"max_output_tokens": 16_384}, marks=needs_profiles),
        ("openai", {}, {"model": "house"}, {"model": "house", "max_output_tokens": 128_000}),
        ("openai", {}, {"web_search_options": {}}, {"server_tools": 1}),
        ("openai", {"extra_body": {"n": 2}}, {}, {"n": 2}),
        ("completions", {"best_of": 5}, {}, {"n": 5}),
        ("responses", {}, {}, {"min_output_tokens": 16}),
        ("responses", {}, {"previous_response_id": "r1"}, {"stored_context": True}),
        (
            "responses",
            {},
            {"tools": [{"type": "web_search"}, {"type": "function"}]},
            {"server_tools": 1},
        ),
        (
            "anthropic",
            {},
            {"tools": [{"type": "web_search_1", "max_uses": 4}]},
            {"server_tools": 4},
        ),
        ("anthropic", {"thinking": THINKING}, {}, {"min_output_tokens": 1025}),
        ("anthropic", {}, {"speed": "fast"}, {"tier": "fast"}),
        ("gemini", {}, {"tools": [{"google_search": {}}]}, {"server_tools": 1}),
        (
            *("converse", {"additional_model_request_fields": {"thinking": THINKING}}, {}),
            {"min_output_tokens": 1025},
        ),
        ("azure", {"azure_deployment": "prod"}, {}, {"model": "prod"}),
        ("azure", {"azure_deployment": "prod", "model": "gpt-4o"}, {}, {"model": "gpt-4o"}),
        ("embeddings", {}, {}, {"provider": "openai", "model": "text-embedding-3-small"}),
        ("titan", {}, {}, {"provider": "aws", "model": "amazon.titan-embed-text-v1"}),
    ],
    ids=str,
)
def test_describing_a_request(server, name, options, kwargs, expected):
    found = describe(server.client(name, **options), kwargs, BOOK)
    assert {key: getattr(found, key) for key in expected} == expected


def test_the_sdks_own_variable_says_who_bills(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://api.groq.com/openai/v1")
    assert describe(client("openai", None), {}, BOOK).provider == "groq"


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_limit_that_is_too_high_is_told_from_other_errors(provider, vendor):
    provider.script(Reply(max_output_tokens=100), Reply(status=400), Reply(status=429))
    for expected in (True, False, False):
        with pytest.raises(Exception, match=r"4\d\d") as caught:
            provider.chat(vendor, max_tokens=500).invoke("Hello")
        assert rejected_output_limit(caught.value) is expected
