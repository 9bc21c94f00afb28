"""Describes a chat call for the audit, by sizes and keyed hashes. No text leaves this module."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import TYPE_CHECKING

from xxhash import xxh3_128, xxh3_128_digest

from spendfuse.langchain.content import Content, role_of
from spendfuse.langchain.prompts import PromptSize
from spendfuse.pricing.bounds import utf8
from spendfuse.wire.shape import PREFIX_SIZES, History, Shape, pack

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

_BYTES_PER_MEDIA_TOKEN = 4

# Buffer memory pastes the history into one message. To see that, the last words of recent replies
# are kept, under a digest of how the prompt that each one answered began.
_endings: dict[bytes, bytes] = {}
_REMEMBERED_ENDINGS = 1_024
_ENDING_SIZE = 48
_OPENING_SIZES = tuple(512 << step for step in range(12))


def shape(
    key: bytes,
    prompt: PromptSize,
    reply: BaseMessage | None,
    *,
    attempt: int = 1,
    branch: bool = False,
    node_visits: int = 0,
    tool_repeats: int = 0,
    task: str = "",
) -> str:
    """The call's `spendfuse.shape`. `task` is LangGraph's `langgraph_checkpoint_ns`."""
    messages, content, start = prompt.messages, prompt.content, 0
    while start < len(messages) - 1 and role_of(messages[start]) == "system":
        start += 1
    fixed, fixed_size = _serialise(content, 0, start) if start else (b"", 0)
    if prompt.arguments:
        arguments = utf8(prompt.arguments)
        fixed, fixed_size = arguments + fixed, fixed_size + len(arguments)

    answer = _reply_text(reply) if reply is not None else b""
    if len(messages) - start > 1:
        conversation, size, resent_size, history = _read_history(key, prompt, start)
    else:
        conversation, size = _serialise(content, start, len(messages))
        history = None
        resent_size = _quoted_history(conversation, answer) if size >= _OPENING_SIZES[0] else 0
    reach = len(fixed) + len(conversation)
    return pack(
        Shape(
            attempt,
            node_visits,
            tool_repeats,
            branch,
            history is None and resent_size > 0,
            fixed_size,
            size,
            resent_size,
            _hash(key, fixed) if fixed else 0,
            _hash(key, conversation),
            _hash(key, answer),
            _hash(key, utf8(task)) if task else 0,
            history,
            _prefix_hashes(key, fixed, conversation) if reach >= PREFIX_SIZES[0] else (),
        )
    )


def _hash(key: bytes, data: bytes | memoryview) -> int:
    return _keyed(key, xxh3_128_digest(data)) if data else 0


@lru_cache(4096)  # a system prompt, a task and a history's parts come again and again
def _keyed(key: bytes, digest: bytes) -> int:
    """The fast hash reads the text; the keyed one keeps a reader from checking guesses at it."""
    return int.from_bytes(blake2b(key + digest, digest_size=8).digest())


def _serialise(content: Content, first: int, end: int) -> tuple[bytes, int]:
    """Some messages' bytes and size. Both add up, so a history hashes alike wherever it is cut."""
    texts, size = content.texts[first:end], 0
    for position, allowance, fingerprint in content.media:
        if first <= position < end:
            texts[position - first] += fingerprint
            size += allowance.estimate * _BYTES_PER_MEDIA_TOKEN - len(utf8(fingerprint))
    data = "".join(texts).encode("utf-8", "surrogatepass")
    return data, max(size + len(data), 0) if size else len(data)


def _reply_text(reply: BaseMessage) -> bytes:
    """What survives of a reply when a program stores it as a string, or else its tool calls."""
    fields = reply.__dict__
    content = fields["content"]
    text = (content if isinstance(content, str) else reply.text).strip()
    return utf8(text or "".join([str(call["id"]) for call in fields.get("tool_calls", ())]))


def _read_history(
    key: bytes, prompt: PromptSize, system_messages: int
) -> tuple[bytes, int, int, History]:
    """The conversation's bytes, size and resent size, and its make-up."""
    messages = prompt.messages[system_messages:]
    count = len(messages)
    question = _last(messages, "question", count)
    reply = _last(messages, "reply", count)
    past, steps, before_reply = max(question, 0), question + 1, max(reply, 0)

    # Only the last few messages are cut apart, so all that stands before them is read in one go.
    content, pieces = prompt.content, []
    ends = {0: (0, 0)}  # by position: the length and the size of what stands before it
    first = length = size = 0
    for end in sorted({past, steps, before_reply, reply + 1, count - 1, count} - {0}):
        piece, piece_size = _serialise(content, system_messages + first, system_messages + end)
        pieces.append(piece)
        first, length, size = end, length + len(piece), size + piece_size
        ends[end] = length, size
    conversation = b"".join(pieces)
    view = memoryview(conversation)
    but_last, before = ends[count - 1], ends[before_reply]
    history = History(
        system_messages,
        past,
        past - max(_last(messages, "question", past), 0),
        count - steps,
        count - reply if reply > question else 0,
        ends[past][1],
        size - ends[steps][1],
        but_last[1],
        before[1],
        _hash(key, view[: but_last[0]]),
        _hash(key, view[: before[0]]),
        _hash(key, _reply_text(messages[reply])) if reply >= 0 else 0,
    )
    return conversation, size, ends[reply + 1][1], history


def _last(messages: Sequence[BaseMessage], role: str, before: int) -> int:
    for index in range(before - 1, -1, -1):
        if role_of(messages[index]) == role:
            return index
    return -1


def _prefix_hashes(key: bytes, fixed: bytes, conversation: bytes) -> tuple[int, ...]:
    prompt = memoryview(fixed + conversation)
    return tuple([_keyed(key, digest) for digest in _prefix_digests(prompt, PREFIX_SIZES)])


def _prefix_digests(data: memoryview, sizes: Sequence[int]) -> list[bytes]:
    hasher, digests, start = xxh3_128(), [], 0
    for size in sizes[: bisect_right(sizes, len(data))]:
        hasher.update(data[start:size])
        digests.append(hasher.digest())
        start = size
    return digests


def _quoted_history(message: bytes, answer: bytes) -> int:
    """How much of the message goes before the end of an earlier reply that it quotes."""
    openings = _prefix_digests(memoryview(message), _OPENING_SIZES)
    size = 0
    for opening in reversed(openings):
        if ending := _endings.get(opening):
            position = message.rfind(ending)
            size = position + len(ending) if position >= 0 else 0
            break
    # A reply that only repeats its prompt would make every later use of that prompt a history.
    if openings and len(answer) >= _ENDING_SIZE and (size or answer[-_ENDING_SIZE:] not in message):
        if len(_endings) >= _REMEMBERED_ENDINGS:
            _endings.clear()
        _endings[openings[-1]] = answer[-_ENDING_SIZE:]
    return size
