import base64
import zlib

import pytest
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from langchain_core.tools import tool
from pydantic import BaseModel, Field

from spendfuse.langchain.prompts import measure, measure_messages, prompt_options, reply_text_size
from tests.support.provider import VENDORS, Reply, prose

MEGABYTE = base64.b64encode(bytes(range(256)) * 4096).decode()


class Answer(BaseModel):
    text: str = Field(description=prose(600))


@tool(description=prose(500))
def search(query: str) -> str:
    return query


def size_of(*blocks):
    return measure([HumanMessage(list(blocks))], {})


@pytest.mark.parametrize("vendor", VENDORS)
def test_an_agents_prompt_is_bounded_and_estimated_on_each_vendor(provider, vendor):
    llm = provider.chat(vendor).bind_tools([search])
    provider.script(Reply(text=prose(100), tool_calls=[("search", {"query": prose(300)})]))
    messages = [SystemMessage(prose(400)), HumanMessage(prose(150))]
    messages.append(llm.invoke(messages))
    messages.append(ToolMessage(prose(700), tool_call_id=messages[-1].tool_calls[0]["id"]))
    llm.invoke(messages)
    billed = provider.requests[-1].input_tokens

    size = measure(messages, llm.kwargs)
    assert billed <= size.tight_bound() <= size.quick_bound
    assert size.estimate() == pytest.approx(billed, rel=0.1)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"response_format": Answer},
        {"response_format": {"type": "json_schema", "json_schema": Answer.model_json_schema()}},
        {"tools": [search]},
        {"tools": [Answer]},
        {"system": prose(600)},
    ],
)
def test_schemas_and_tools_in_the_arguments_are_counted(kwargs):
    assert 500 < measure([HumanMessage("hi")], kwargs).estimate() < 1_000


@pytest.mark.parametrize("place", ["model_kwargs", "extra_body"])
def test_tools_that_are_set_on_the_model_are_counted(provider, place):
    model = provider.chat("openai", **{place: {"tools": [Answer.model_json_schema()]}})
    assert measure([HumanMessage("hi")], prompt_options(model, {})).estimate() > 500


def test_other_arguments_are_not_counted():
    kwargs = {"temperature": 0, "tools": [], "extra_headers": {"x": prose(500)}}
    assert measure([HumanMessage("hi")], kwargs).estimate() < 10


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{MEGABYTE}"}},
        {"type": "image_url", "image_url": f"data:image/png;base64,{MEGABYTE}"},
        {"type": "image_url", "image_url": {"url": "https://example.com/cat.png"}},
        {"type": "image", "base64": MEGABYTE, "mime_type": "image/png"},
        {"type": "image", "source_type": "base64", "data": MEGABYTE, "mime_type": "image/png"},
        {"type": "image", "source": {"type": "base64", "data": MEGABYTE}},
        {"type": "media", "mime_type": "image/png", "data": b"\0" * 2**20},
        {"image": {"format": "png", "source": {"bytes": b"\0" * 2**20}}},
        {"inline_data": {"mime_type": "image/png", "data": MEGABYTE}},
        {"type": "non_standard", "value": {"type": "image", "source": {"data": MEGABYTE}}},
        {"type": "tool_result", "content": [{"type": "image", "source": {"data": MEGABYTE}}]},
    ],
    ids=range(11),
)
def test_an_image_has_an_allowance_and_its_data_is_not_text(block):
    size = size_of(block)
    assert 1_000 < size.estimate() < size.tight_bound() <= size.quick_bound < 6_000


@pytest.mark.parametrize(
    "block",
    [
        lambda data: {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
        lambda data: {"type": "video", "base64": data, "mime_type": "video/mp4"},
        lambda data: {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{data}"}},
        lambda data: {"type": "document", "source": {"type": "base64", "data": data}},
    ],
)
def test_sound_film_and_files_grow_with_their_size(block):
    small, large = size_of(block(MEGABYTE[:4000])), size_of(block(MEGABYTE))
    assert small.tight_bound() < large.tight_bound() < len(MEGABYTE) / 20


@pytest.mark.parametrize(
    "block",
    [
        prose(5_000),
        {"type": "text", "text": prose(5_000), "cache_control": {"type": "ephemeral"}},
        {"type": "text-plain", "text": prose(5_000), "mime_type": "text/plain"},
        {"type": "document", "source": {"type": "text", "data": prose(5_000)}},
        {"type": "a_new_kind", "parts": [{"words": prose(5_000)}]},
    ],
    ids=range(5),
)
def test_text_is_counted_in_whatever_block_it_stands(block):
    assert size_of(block).estimate() == pytest.approx(5_000, rel=0.05)


@pytest.mark.parametrize("packed", [False, True])
def test_a_pdf_is_sized_by_its_pages(packed):
    objects = b"<< /Type /Pages /Count 10 >>" + b"<</Type/Page/Parent 1 0 R>>" * 10
    if packed:
        objects = b"<< /Type /ObjStm /N 11 >>\nstream\n%b\nendstream" % zlib.compress(objects)
    pdf = b"%PDF-1.5\n" + objects
    text = base64.b64encode(pdf).decode()
    for block in (
        {"type": "file", "base64": text, "mime_type": "application/pdf"},
        {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{text}"}},
        {"document": {"format": "pdf", "source": {"bytes": pdf}}},
    ):
        assert 50_000 < size_of(block).tight_bound() < 51_000


@pytest.mark.parametrize("data", ["JVBERi0xL", "JVBERi0é", b"%PDF-/ObjStm stream\nnot packed"])
def test_a_broken_pdf_is_sized_by_its_bytes(data):
    assert 5_000 < size_of({"type": "file", "data": data}).tight_bound() < 6_000


def test_a_prompt_is_the_sum_of_its_parts():
    messages = [SystemMessage(prose(40)), HumanMessage("héllo 👋", name="ann"), AIMessage("hi")]
    kwargs = {"tools": [search]}
    parts = sum(measure_messages([message]).estimate() for message in messages)
    assert measure(messages, kwargs).estimate() == measure([], kwargs).estimate() + parts


def test_completions_and_embeddings_are_plain_text():
    assert measure(prose(100), {}).estimate() == pytest.approx(100, abs=5)
    assert measure([prose(100)] * 3, {}).estimate() == pytest.approx(300, abs=15)
    assert measure("日本", {}).quick_bound >= 6


@pytest.mark.parametrize(
    "reply",
    [
        AIMessageChunk("12345"),
        AIMessageChunk([{"type": "thinking", "thinking": "123"}, {"type": "text", "text": "45"}]),
        AIMessageChunk([{"type": "reasoning", "summary": [{"text": "12345"}]}]),
        AIMessageChunk("", additional_kwargs={"reasoning_content": "12345"}),
        AIMessageChunk(
            [{"type": "input_json_delta", "partial_json": '{"a":'}],
            tool_call_chunks=[{"args": '{"a":', "index": 0, "name": None, "id": None}],
        ),
    ],
)
def test_a_replys_size_is_its_text_reasoning_and_arguments_once(reply):
    assert reply_text_size(reply) == 5


def test_marks_for_the_providers_cache_and_media_are_noticed():
    mark = {"cache_control": {"type": "ephemeral"}}
    image = {"type": "image", "url": "https://example.com/cat.png"}
    plain = size_of({"type": "text", "text": "what is cache_control?"})

    assert (plain.asks_caching, plain.has_media) == (False, False)
    assert (size_of(image).asks_caching, size_of(image).has_media) == (False, True)
    assert size_of({"type": "text", "text": "hi"} | mark).asks_caching
    assert size_of(image | {"extras": mark}).asks_caching
    assert size_of("hi", {"cachePoint": {"type": "default"}}).asks_caching
    assert measure([HumanMessage("hi")], {"tools": [{"name": "search"} | mark]}).asks_caching
