import copy
import random

import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, ChatMessage, HumanMessage, SystemMessage, ToolMessage

from spendfuse.langchain.prompts import measure
from spendfuse.langchain.trimming import documents_tokens, trim_documents, trim_history
from tests.support.provider import prose


def chat(turns):
    messages = [SystemMessage(prose(400))]
    for turn in range(turns):
        messages += [HumanMessage(prose(150, turn)), AIMessage(prose(200, turn))]
    return messages[:-1]


def step(name, results=1, tokens=20):
    ids = [f"{name}-{index}" for index in range(results)]
    calls = [{"name": "search", "args": {"q": name}, "id": call_id} for call_id in ids]
    answers = [ToolMessage(prose(tokens), tool_call_id=call_id) for call_id in ids]
    return [AIMessage("", tool_calls=calls), *answers]


def agent_history(rng):
    messages = [SystemMessage(prose(30))] * rng.randrange(2)
    for turn in range(rng.randint(1, 6)):
        messages.append(HumanMessage(prose(rng.randint(5, 60))))
        for index in range(rng.randrange(5)):
            messages += step(f"{turn}.{index}", rng.randint(1, 3), rng.randint(1, 150))
        messages.append(AIMessage(prose(rng.randint(5, 60))))
    return messages[:-1]


def test_a_history_that_fits_is_the_same_list():
    messages = chat(3)
    assert trim_history(messages, {}, 1_300, 6) is messages
    assert trim_history(messages, {}, None, None) is messages


@pytest.mark.parametrize(("max_tokens", "max_messages"), [(2_000, None), (None, 11), (9_000, 10)])
def test_the_system_prompt_the_question_and_whole_recent_exchanges_stay(max_tokens, max_messages):
    messages = chat(20)
    assert trim_history(messages, {}, max_tokens, max_messages) == [messages[0], *messages[-9:]]


def test_an_agent_keeps_its_question_and_loses_its_oldest_steps():
    question = [SystemMessage("rules"), HumanMessage("find it")]
    steps = [*step("a"), *step("b", results=2), *step("c")]
    assert trim_history(question + steps, {}, None, 7) == question + steps[2:]
    assert trim_history(question + steps, {}, None, 6) == question + steps[5:]


def test_nothing_fits_without_the_question_and_the_latest_step():
    assert trim_history(chat(2), {}, 500, None) is None
    assert trim_history([HumanMessage("hi"), *step("a", tokens=900)], {}, 500, None) is None
    assert trim_history([HumanMessage("hi")], {}, None, 0) is None


def test_tools_take_up_room():
    tools = {"tools": [{"name": "search", "description": prose(700)}]}
    assert len(trim_history(chat(20), tools, 2_100, None)) == 6


def test_a_system_message_stays_wherever_it_stands():
    messages = chat(3)
    messages.insert(3, ChatMessage(role="developer", content="Be brief."))
    assert trim_history(messages, {}, None, 3) == [messages[0], messages[3], messages[-1]]


def test_a_tool_result_in_the_users_turn_is_not_taken_for_a_question():
    use = AIMessage([{"type": "tool_use", "id": "1", "name": "search", "input": {}}])
    result = HumanMessage([{"type": "tool_result", "tool_use_id": "1", "content": "found"}])
    messages = [*chat(2), use, result]
    assert trim_history(messages, {}, None, 4) == [messages[0], *messages[-3:]]


def test_trimmed_agent_histories_are_valid_and_the_originals_untouched():
    rng, trimmed = random.Random(7), 0
    for _ in range(400):
        messages = agent_history(rng)
        before = copy.copy(messages)
        max_tokens, max_messages = rng.randint(100, 2_000), rng.randint(3, 30)
        kept = trim_history(messages, {}, max_tokens, max_messages)
        assert messages == before
        if kept is None:
            continue
        trimmed += kept is not messages

        assert len(kept) <= max_messages
        assert measure(kept, {}).estimate() <= max_tokens
        assert kept[-1] is messages[-1]
        assert [m for m in kept if m.type == "system"] == [m for m in before if m.type == "system"]
        assert next(m for m in kept if m.type != "system").type == "human"
        questions = [m for m in kept if m.type == "human"]
        assert questions[-1] is [m for m in messages if m.type == "human"][-1]
        unanswered = set()
        for message in kept:
            if message.type == "tool":
                unanswered.remove(message.tool_call_id)
            else:
                assert not unanswered
                unanswered = {call["id"] for call in getattr(message, "tool_calls", ())}
        assert not unanswered
    assert trimmed > 200


def test_the_best_documents_that_fit_are_kept():
    documents = [Document(prose(tokens)) for tokens in (300, 300, 600, 10)]
    assert trim_documents(documents, 1_000) == documents[:2]
    assert trim_documents(documents, 2_000) is documents
    assert documents_tokens(documents) == pytest.approx(1_210, rel=0.02)


def test_a_first_document_that_is_too_long_is_cut_in_a_copy():
    document = Document(prose(1_000), id="a", metadata={"source": "handbook"})
    (cut,) = trim_documents([document, Document("second")], 100)

    assert 90 <= documents_tokens([cut]) <= 100
    assert (cut.id, cut.metadata) == ("a", {"source": "handbook"})
    assert document.page_content == prose(1_000)
    assert trim_documents([document], 0) == []
