"""What prices and limits come to in a guarded program."""

import gc
import weakref

import pytest
from langchain_core import embeddings, language_models
from langchain_core.messages import HumanMessage
from pydantic import BaseModel

from spendfuse import BudgetExceeded
from spendfuse.providers.exchange import active
from tests.support.canned import (
    PLAIN_WAYS,
    STREAM_WAYS,
    CannedServer,
    call,
    chat,
    chat_stream,
    events,
    response_body,
    tokens,
    whole,
)

A_DOLLAR = "rules: [{name: cap, per: process, limit: {usd: 1}}]"
SHORT_REPLIES = "rules: [{name: short, per: call, limit: {output_tokens: 300}}]"


@pytest.fixture
def server():
    with CannedServer() as canned:
        yield canned


def test_fake_embeddings_cost_nothing_but_a_fake_chat_model_needs_a_price(guarded):
    spans = guarded(A_DOLLAR)
    embeddings.FakeEmbeddings(size=2).embed_query("hi")
    embeddings.DeterministicFakeEmbedding(size=2).embed_documents(["hi"])
    assert spans.of("spendfuse.cost.nano_usd") == [0, 0]
    with pytest.raises(BudgetExceeded) as caught:
        language_models.FakeListChatModel(responses=["a"]).invoke("hi")
    assert caught.value.cause == "unpriced"


@pytest.mark.parametrize(
    "class_name", ["HuggingFaceEmbeddings", "FastEmbedEmbeddings", "OllamaEmbeddings"]
)
def test_local_embeddings_cost_nothing_whatever_their_model_is_called(guarded, class_name):
    spans = guarded(A_DOLLAR)
    members = {
        "embed_query": lambda self, text: [0.0],
        "embed_documents": lambda self, texts: [[0.0] for _ in texts],
    }
    model = type(class_name, (embeddings.Embeddings,), members)()
    model.model_name = "text-embedding-3-small"
    model.embed_query("hi")
    assert spans.of("spendfuse.cost.nano_usd") == [0]


def test_an_image_is_held_at_what_its_model_counts(guarded, server):
    guarded("rules: [{name: cap, per: run, limit: {tokens: 20000}}]")
    prompt = [HumanMessage([{"type": "image", "url": "https://example.com/cat.png"}])]
    assert server.client("openai", chat(tokens(800, 20))).invoke(prompt).text == "Hi"
    with pytest.raises(BudgetExceeded):
        server.client("openai", chat(tokens(25_500, 20)), model="gpt-4o-mini").invoke(prompt)
    assert len(server.bodies) == 1


def cut_off(request):
    usage = {"input_tokens": 10, "output_tokens": request["max_output_tokens"], "total_tokens": 310}
    reason = {"reason": "max_output_tokens"}
    body = response_body(usage, status="incomplete", incomplete_details=reason)
    if not request.get("stream"):
        return whole(body)
    delta = {"item_id": "m1", "output_index": 0, "content_index": 0, "delta": "Hi"}
    return events(
        {"type": "response.created", "response": body | {"usage": None, "output": []}},
        {"type": "response.output_text.delta"} | delta,
        {"type": "response.incomplete", "response": body},
    )


@pytest.mark.parametrize("way", [*PLAIN_WAYS, *STREAM_WAYS])
async def test_a_responses_reply_that_ends_at_our_limit_raises(guarded, server, way):
    spans = guarded(SHORT_REPLIES)
    with pytest.raises(BudgetExceeded) as caught:
        await call(server.client("responses", cut_off), way)
    assert caught.value.partial.text == "Hi"
    assert spans.of("spendfuse.cost.nano_usd") == [10 * 1_250 + 300 * 10_000]


def test_structured_output_from_responses_that_ends_at_our_limit_raises(guarded, server):
    class Answer(BaseModel):
        text: str

    spans = guarded(SHORT_REPLIES)
    with pytest.raises(BudgetExceeded):
        server.client("responses", cut_off).with_structured_output(Answer).invoke("Hello")
    assert spans.of("spendfuse.cost.source") == ["list"]


def test_a_responses_reply_that_ends_at_its_own_limit_is_returned(guarded, server):
    guarded(SHORT_REPLIES)
    assert server.client("responses", cut_off, max_tokens=100).invoke("Hello").text == "Hi"
    assert server.bodies[0]["max_output_tokens"] == 100


@pytest.mark.parametrize("way", ["invoke", "stream"])
def test_an_exchange_is_freed_without_the_garbage_collector(guarded, server, way):
    guarded(A_DOLLAR)
    model = server.client("openai", (chat if way == "invoke" else chat_stream)(tokens(10, 20)))
    gates = []
    model.root_client._client.event_hooks["request"] = [
        lambda _: gates.append(weakref.ref(active.get()._gate))
    ]
    gc.disable()
    try:
        list(getattr(model, way)([HumanMessage("Hello")]))
        assert [gate() for gate in gates] == [None]
    finally:
        gc.enable()
