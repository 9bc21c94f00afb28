"""The `spendfuse.shape` attribute: sizes and keyed hashes of a prompt, for the audit."""

from __future__ import annotations

import struct
from binascii import a2b_base64, b2a_base64
from typing import NamedTuple

# A prompt is also hashed up to each of these sizes, to find a shared start inside one message.
PREFIX_SIZES = tuple(round(4096 * 2 ** (step / 2)) for step in range(17))

_VERSION = "1"
_CORE = struct.Struct("<3I2?3I4Q")
_HISTORY = struct.Struct("<9I3Q")
_PREFIXES = [struct.Struct(f"<{count}Q") for count in range(len(PREFIX_SIZES) + 1)]


class History(NamedTuple):
    """How a conversation of several messages is made up."""

    system_messages: int
    past_messages: int  # before the latest question
    exchange_messages: int  # in the last exchange of those
    steps_messages: int  # after the latest question: an agent's tool calls and their results
    last_step_messages: int
    past_size: int
    steps_size: int
    but_last_size: int
    before_reply_size: int
    but_last_hash: int  # of all but the last message
    before_reply_hash: int  # of what stands before the latest reply: the prompt that it answered
    last_reply_hash: int  # of that reply; 0 for none


class Shape(NamedTuple):
    """Sizes are bytes of text, with an allowance for media."""

    attempt: int
    node_visits: int
    tool_repeats: int
    branch: bool
    inline_history: bool  # the conversation is one message, which quotes an earlier reply
    fixed_size: int  # tools, schemas and the leading system messages
    conversation_size: int  # the other messages
    resent_size: int  # the conversation up to the end of its latest reply
    fixed_hash: int
    conversation_hash: int
    reply_hash: int  # of this call's own reply; 0 for none
    task_hash: int  # of the LangGraph task, which a resume or a retry runs again; 0 for none
    history: History | None = None
    prefix_hashes: tuple[int, ...] = ()  # one for each of `PREFIX_SIZES` that the prompt reaches


def pack(shape: Shape) -> str:
    *core, history, prefix_hashes = shape
    data = _CORE.pack(*core) + (b"\1" + _HISTORY.pack(*history) if history else b"\0")
    if prefix_hashes:
        data += _PREFIXES[len(prefix_hashes)].pack(*prefix_hashes)
    return _VERSION + b2a_base64(data, newline=False).decode()


def unpack(text: str) -> Shape | None:
    """None for another version's shape or a broken one: any sender may set the attribute."""
    if text[:1] != _VERSION:
        return None
    try:
        data = a2b_base64(text[1:], strict_mode=True)
        history, rest = None, data[_CORE.size + 1 :]
        if data[_CORE.size]:
            history, rest = History._make(_HISTORY.unpack_from(rest)), rest[_HISTORY.size :]
        prefix_hashes = _PREFIXES[len(rest) // 8].unpack(rest)
        return Shape._make((*_CORE.unpack_from(data), history, prefix_hashes))
    except (ValueError, IndexError, struct.error):
        return None
