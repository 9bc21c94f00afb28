import base64

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from spendfuse.langchain.prompts import measure
from spendfuse.langchain.shapes import shape
from spendfuse.wire.shape import unpack
from tests.support.provider import prose

KEY = b"k" * 32
SECRET = "the launch code is 8675309"


def shape_of(messages, reply=None, key=KEY, **facts):
    return unpack(shape(key, measure(messages, {}), reply, **facts))


def hashes(made):
    fields = made._asdict() | made.history._asdict()
    return {*made.prefix_hashes, *(fields[name] for name in fields if name.endswith("_hash"))}


def test_a_shape_holds_no_text_and_stays_small():
    messages = [SystemMessage(SECRET), *[HumanMessage(SECRET * 200), AIMessage(SECRET)] * 100]
    text = shape(
        KEY, measure(messages, {"tools": [{"name": SECRET}]}), AIMessage(SECRET), task=SECRET
    )

    assert len(text) < 400
    assert b"launch" not in base64.b64decode(text[1:])


def test_no_hash_can_be_matched_without_the_key():
    messages = [SystemMessage(prose(2_000)), HumanMessage("a"), AIMessage("b"), HumanMessage("c")]
    ours, again, theirs = (
        shape_of(messages, AIMessage("d"), key, task="node:1") for key in (KEY, KEY, b"other")
    )
    assert ours == again
    assert not hashes(ours) & hashes(theirs)


def test_a_turn_names_the_prompt_and_the_reply_before_it():
    first = [SystemMessage("rules"), HumanMessage("a question")]
    reply = AIMessage([{"type": "text", "text": "an answer\n"}])
    earlier = shape_of(first, reply)
    later = shape_of([*first, AIMessage("an answer"), HumanMessage("more")])

    assert later.history.before_reply_hash == earlier.conversation_hash
    assert later.history.last_reply_hash == earlier.reply_hash
    assert (later.fixed_size, later.resent_size, later.conversation_size) == (5, 19, 23)


def test_prompts_that_differ_only_in_their_image_differ():
    def page(fill):
        image = {"type": "image", "base64": "A" * 5_000 + fill * 5_000, "mime_type": "image/png"}
        return shape_of([HumanMessage([{"type": "text", "text": "Read this page."}, image])])

    assert page("B").conversation_hash == page("B").conversation_hash != page("C").conversation_hash


@pytest.mark.parametrize(
    "messages",
    [
        [],
        [SystemMessage("")],
        [SystemMessage("a"), SystemMessage("b")],
        [AIMessage("a"), AIMessage("b")],
        [HumanMessage("\ud800"), HumanMessage([])],
    ],
)
def test_odd_prompts_have_a_shape(messages):
    assert shape_of(messages, attempt=3).attempt == 3


@pytest.mark.parametrize("text", ["", "1", "2AAAA", "1AAAA", "1é", "1!!!!", "1" + "A" * 4_000])
def test_a_broken_shape_is_none(text):
    assert unpack(text) is None
