"""Usage is asked for on the program's behalf, and the program notices nothing."""

import pytest

from spendfuse.pricing.usage import Usage
from tests.support.canned import (
    STREAM_WAYS,
    RecordingGate,
    call,
    chunk,
    events,
    tokens,
    watched,
    whole,
)

TEXT = (chunk("Hi"), chunk("!", finish="stop"))
TOOL = {"name": "f", "description": "", "parameters": {"properties": {"stream": {}, "n": {}}}}


def only_when_asked(request):
    asked = request.get("stream_options", {}).get("include_usage")
    return events(*TEXT, *[chunk(usage=tokens(10, 20))] * bool(asked), done=True).in_pieces_of(100)


def received(chunks):
    return [piece.model_dump(exclude={"id"}) for piece in chunks]


@pytest.mark.parametrize("way", STREAM_WAYS)
@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"stream_options": {"include_usage": False}},
        {"extra_body": {"stream_options": {"include_usage": False}, "x": {"stream": False}}},
        {"tools": [{"type": "function", "function": TOOL}]},
    ],
)
async def test_usage_is_asked_for_and_kept_from_the_program(server, way, kwargs):
    model = server.client("openai", only_when_asked)
    unwatched = await call(model, way, **kwargs)
    with watched() as exchange:
        assert received(await call(model, way, **kwargs)) == received(unwatched)
    assert exchange.reading().usage == Usage(10, 20)
    assert server.bodies[1] == server.bodies[0] | {"stream_options": {"include_usage": True}}


async def test_an_answer_with_one_empty_choice_is_kept_from_the_program_too(server):
    answer = chunk(usage=tokens(10, 20)) | {"choices": [{"index": 0, "delta": {}}]}
    with watched() as exchange:
        chunks = await call(server.client("openai", events(*TEXT, answer, done=True)), "stream")
    assert not any(piece.usage_metadata for piece in chunks)
    assert exchange.reading().usage == Usage(10, 20)


async def test_usage_on_a_chunk_of_the_reply_reaches_the_program(server):
    answer = events(chunk("Hi"), chunk("", tokens(10, 20), "stop"), done=True)
    with watched():
        chunks = await call(server.client("openai", answer), "stream")
    assert any(piece.usage_metadata for piece in chunks)


async def test_a_program_that_asks_for_usage_gets_it(server):
    with watched():
        chunks = await call(server.client("openai", only_when_asked, stream_usage=True), "stream")
    assert [c.usage_metadata["total_tokens"] for c in chunks if c.usage_metadata] == [30]


async def test_a_bill_that_comes_unasked_still_reaches_the_program(server):
    answer = events(*TEXT, chunk(usage=tokens(10, 20, cost=0.1)), done=True)
    with watched():
        chunks = await call(server.client("openai", answer), "stream")
    assert any(piece.usage_metadata for piece in chunks)


@pytest.mark.parametrize("way", STREAM_WAYS)
async def test_a_server_that_rejects_the_question_is_asked_once(server, way):
    def strict(request):
        return (
            whole({"error": "no"}, 422) if "stream_options" in request else events(*TEXT, done=True)
        )

    # A path of its own: what is learnt about a URL lasts, and a later test may get this port.
    model = server.client("openai", strict, base_url=f"{server.url}/strict-{way}")
    for _ in range(2):
        with watched(RecordingGate(refuses=True)) as exchange:
            assert "".join(piece.content for piece in await call(model, way)) == "Hi!"
        assert (exchange.requests, exchange.reading().usage) == (1, None)
    assert ["stream_options" in body for body in server.bodies] == [True, False, False]


async def test_an_error_of_the_programs_own_reaches_it_and_teaches_nothing(server):
    too_long = whole({"error": {"message": "too long"}}, 400)
    answers = too_long, too_long, only_when_asked
    model = server.client("openai", *answers, base_url=f"{server.url}/unknown")
    with watched(), pytest.raises(Exception, match="too long"):
        await call(model, "stream")
    with watched() as exchange:
        await call(model, "stream")
    assert exchange.reading().usage == Usage(10, 20)
