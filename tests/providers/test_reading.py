"""Usage is read from the raw reply of every client, however it is called."""

import json
import random

import httpx2
import pytest

from spendfuse.pricing.usage import Usage
from spendfuse.providers.body import Body
from spendfuse.providers.routes import _ROUTES
from tests.support import canned
from tests.support.canned import (
    PLAIN_WAYS,
    STREAM_WAYS,
    call,
    chat,
    chat_stream,
    claude_body,
    claude_events,
    events,
    gemini_body,
    response_body,
    tokens,
    watched,
    whole,
)

COUNTS = {"input_tokens": 10, "output_tokens": 20, "total_tokens": 30}
GEMINI_COUNTS = {"promptTokenCount": 10, "candidatesTokenCount": 20, "totalTokenCount": 30}
CUT_OFF = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
CLAUDE_EVENTS = claude_events(
    COUNTS | {"output_tokens": 1}, {"output_tokens": 20}, stop="max_tokens"
)
CHAT = chat(tokens(10, 20), finish="length"), chat_stream(tokens(10, 20), finish="length")

# A plain and a streamed reply of 10 tokens in and 20 out, which ended at the output limit.
REPLIES = dict.fromkeys(
    ("openai", "azure", "groq", "mistral", "deepseek", "xai", "openrouter"), CHAT
)
REPLIES |= {
    "responses": (
        whole(response_body(COUNTS, **CUT_OFF)),
        events(
            {"type": "response.created", "response": response_body(None, status="in_progress")},
            {"type": "response.incomplete", "response": response_body(COUNTS, **CUT_OFF)},
        ),
    ),
    "anthropic": (whole(claude_body(COUNTS, stop="max_tokens")), events(*CLAUDE_EVENTS)),
    "gemini": (
        whole(gemini_body(GEMINI_COUNTS, finish="MAX_TOKENS")),
        events(
            gemini_body({"promptTokenCount": 10}, finish=None),
            gemini_body(GEMINI_COUNTS, finish="MAX_TOKENS"),
        ),
    ),
    "converse": (
        canned.converse(10, 20, "max_tokens"),
        canned.converse_stream(10, 20, "max_tokens"),
    ),
    "invoke": (whole(claude_body(COUNTS, stop="max_tokens")), canned.invoke_events(*CLAUDE_EVENTS)),
}


async def read(model, way="invoke"):
    with watched() as exchange:
        await call(model, way)
    return exchange.reading()


@pytest.mark.parametrize("name", REPLIES)
async def test_every_client_is_read_plain_and_streamed_sync_and_async(server, name):
    model = server.client(name)
    for way in (*PLAIN_WAYS, *STREAM_WAYS):
        server.answers = [REPLIES[name][way in STREAM_WAYS]]
        with watched() as exchange:
            await call(model, way)
        reading = exchange.reading()
        assert (reading.usage, reading.complete, reading.hit_limit) == (
            Usage(10, 20),
            True,
            True,
        ), way
        assert (exchange.fate, exchange.requests) == ("accepted", 1)


@pytest.mark.parametrize("name", ["openai", "anthropic", "gemini", "mistral"])
@pytest.mark.parametrize("change", [lambda a: a.gzipped(), lambda a: a.in_pieces_of(7)])
async def test_compressed_and_fragmented_bodies_are_read(server, name, change):
    model = server.client(name)
    for way in (*PLAIN_WAYS, *STREAM_WAYS):
        server.answers = [change(REPLIES[name][way in STREAM_WAYS])]
        reading = await read(model, way)
        assert (reading.usage, reading.complete) == (Usage(10, 20), True), way


async def test_a_long_stream_whose_text_imitates_usage_is_read_right(server):
    imitation = json.dumps({"usage": tokens(1, 1), "model": "x", "finish_reason": "length"})
    answer = chat_stream(tokens(10, 20), texts=[imitation * 20] * 100)
    reading = await read(server.client("openai", answer), "stream")
    assert (reading.usage, reading.model, reading.hit_limit) == (Usage(10, 20), "gpt-4o", False)


async def test_a_mocked_transport_is_read(server):
    body = CHAT[0].pieces[0]
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=json.loads(body)))
    model = server.client("openai", http_client=httpx2.Client(transport=transport))
    assert (await read(model)).usage == Usage(10, 20)


@pytest.mark.parametrize(
    ("report", "usage"),
    [
        (tokens(94, 33, num_cached_tokens=48), Usage(94, 33, 48)),
        (tokens(540, 45, prompt_cache_hit_tokens=512), Usage(540, 45, 512)),
        (tokens(35, 12, total_tokens=109), Usage(35, 74, reasoning_tokens=62)),
        (
            tokens(9, 20, total_tokens=404, prompt_tokens_details={"audio_tokens": 375}),
            Usage(384, 20, details={"input_audio_tokens": 375}),
        ),
        (tokens(0, 0), None),
        (tokens(-1, -1), None),
        (tokens(10**15, 1), None),
    ],
)
async def test_each_servers_way_of_counting(server, report, usage):
    assert (await read(server.client("openai", chat(report)))).usage == usage


@pytest.mark.parametrize(
    ("bill", "nano_usd"),
    [
        ({"cost": 0.000075}, 75_000),
        ({"cost": {"total_cost": 0.00519}}, 5_190_000),
        ({"cost_in_usd_ticks": 33_534_000}, 3_353_400),
        (
            {"cost": 1e-6, "is_byok": True, "cost_details": {"upstream_inference_cost": 2e-5}},
            21_000,
        ),
        ({"cost": 0, "is_byok": True}, None),
        ({"cost": -1}, None),
        ({"cost": float("nan")}, None),
        ({"cost": "free"}, None),
    ],
)
async def test_a_providers_own_bill(server, bill, nano_usd):
    reading = await read(server.client("openai", chat(tokens(10, 20, **bill))))
    assert reading.billed_nano_usd == nano_usd


async def test_openais_searches_are_counted_but_not_the_pages_that_they_open(server):
    output = [
        {"type": "web_search_call", "id": action, "status": "completed", "action": {"type": action}}
        for action in ("search", "open_page", "search")
    ] + [{"type": "file_search_call", "id": "f", "status": "completed", "queries": []}]
    reading = await read(server.client("responses", whole(response_body(COUNTS, output=output))))
    assert reading.usage.details == {"web_searches": 2, "storage_searches": 1}


@pytest.mark.parametrize(
    ("model", "searches"), [("gemini-2.5-pro", 1), ("gemini-3-pro-preview", 2)]
)
async def test_gemini_charges_by_the_prompt_and_from_version_3_by_the_query(
    server, model, searches
):
    grounded = {"groundingMetadata": {"webSearchQueries": ["a", "b", "a", ""]}}
    answer = events(
        gemini_body(GEMINI_COUNTS, model, None, **grounded), gemini_body(GEMINI_COUNTS, model)
    )
    reading = await read(server.client("gemini", answer), "stream")
    assert reading.usage.details == {"web_searches": searches}


async def test_geminis_interactions_api(server):
    usage = {"total_input_tokens": 10, "total_output_tokens": 15, "total_thought_tokens": 5}
    usage["input_tokens_by_modality"] = [{"modality": "audio", "tokens": 4}]
    step = {"type": "model_output", "content": [{"type": "text", "text": "Hi"}]}
    body = {"id": "i1", "model": "gemini-2.5-flash", "status": "completed", "steps": [step]}
    model = server.client("gemini", whole(body | {"usage": usage}), use_interactions_api=True)
    for way in PLAIN_WAYS:
        assert (await read(model, way)).usage == Usage(10, 20, 0, 0, 5, {"input_audio_tokens": 4})


async def test_zeros_in_claudes_closing_event_do_not_wipe_out_the_input(server):
    answer = events(*claude_events(COUNTS, {"input_tokens": 0, "output_tokens": 25}))
    assert (await read(server.client("anthropic", answer), "stream")).usage == Usage(10, 25)


async def test_claudes_advisor_and_compaction_passes_are_added(server):
    iterations = [
        {"type": "compaction", "input_tokens": 100, "output_tokens": 7},
        {
            "type": "advisor_message",
            "model": "claude-opus-4-8",
            "input_tokens": 5,
            "output_tokens": 3,
        },
        {"type": "message", "input_tokens": 10, "output_tokens": 20},
    ]
    answer = whole(claude_body(COUNTS | {"iterations": iterations}))
    reading = await read(server.client("anthropic", answer))
    assert reading.usage == Usage(115, 30)
    assert [model for model, _ in reading.passes] == [None, None, "claude-opus-4-8"]


@pytest.mark.parametrize(("written", "total"), [(0, Usage(10, 20)), (3, Usage(22, 23))])
async def test_a_model_that_declined_is_paid_once_it_has_written(server, written, total):
    declined = {"type": "message", "model": "claude-fable-5", "input_tokens": 12}
    fallback = {"type": "fallback_message", "model": "claude-opus-4-8"} | COUNTS
    closing = COUNTS | {"iterations": [declined | {"output_tokens": written}, fallback]}
    answer = events(*claude_events(COUNTS, closing, model="claude-fable-5"))
    reading = await read(server.client("anthropic", answer), "stream")
    assert (reading.usage, reading.model) == (total, "claude-opus-4-8")


async def test_other_makers_on_bedrock_are_read_from_its_own_counts(server):
    counts = {"x-amzn-bedrock-input-token-count": "10", "x-amzn-bedrock-output-token-count": "20"}
    body = {"generation": "Hi", "stop_reason": "length"}
    metrics = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 10, "outputTokenCount": 20}}
    answers = whole(body, **counts), canned.invoke_events(body | metrics)
    model = server.client("invoke", *answers, model="meta.llama3-8b-instruct-v1:0")
    for way in ("invoke", "stream"):
        reading = await read(model, way)
        assert (reading.usage, reading.complete, reading.hit_limit) == (Usage(10, 20), True, True)


def test_batches_of_embeddings_are_summed(server):
    data = [{"index": 0, "embedding": [0.123456] * 3000}]
    answer = whole({"data": data, "model": "text-embedding-3-small", "usage": {"prompt_tokens": 4}})
    gate = canned.RecordingGate()
    with watched(gate) as exchange:
        server.client("embeddings", answer, chunk_size=1).embed_documents(["a", "b", "c"])
    reading = exchange.reading()
    assert (reading.usage, reading.model, reading.complete) == (
        Usage(12),
        "text-embedding-3-small",
        True,
    )
    assert (exchange.requests, gate.retries) == (3, [])


def test_bedrocks_embeddings(server):
    answer = whole({"embedding": [0.1]}, **{"x-amzn-bedrock-input-token-count": "4"})
    with watched() as exchange:
        server.client("titan", answer).embed_documents(["a", "b"])
    assert exchange.reading().usage == Usage(8)


def test_no_mangled_reply_makes_a_reader_fail():
    rng = random.Random(3)
    junk = [
        None,
        -1,
        1e400,
        float("nan"),
        10**30,
        2.5,
        "x",
        "",
        [],
        [None],
        [{}],
        {},
        {"a": 1},
        True,
    ]

    def mangled(value):
        if rng.random() < 0.08:
            return rng.choice(junk)
        if isinstance(value, dict):
            return {key: mangled(item) for key, item in value.items()}
        return [mangled(item) for item in value] if isinstance(value, list) else value

    by_modality = {"promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 3}]}
    bodies = [json.loads(plain.pieces[0]) for plain, _ in REPLIES.values()] + CLAUDE_EVENTS
    bodies += [gemini_body(GEMINI_COUNTS | by_modality)] * 3
    for _ in range(1500):
        text = json.dumps(mangled(rng.choice(bodies))).encode()
        text = rng.choice([text, b"data: " + text + b"\n\n", text[: len(text) // 2]])
        for _, kind in _ROUTES:
            body = Body(kind())
            body.feed(text)
            body.end()
            usage = body.reading().usage
            assert usage is None or usage == Usage() or usage.makes_sense()
