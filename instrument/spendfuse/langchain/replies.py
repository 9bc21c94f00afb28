"""A reply as far as it has come: its size, its usage, and what the program can be handed of it."""

from __future__ import annotations

import functools
import operator
from itertools import compress
from typing import Any

from spendfuse.langchain.prompts import reply_text_size
from spendfuse.langchain.reported import read_chunks, read_result
from spendfuse.pricing.bounds import estimate_tokens
from spendfuse.pricing.usage import Reading

_usage = operator.attrgetter("message.usage_metadata")
# Besides those with usage, the chunks at each end of a stream say what it was and how it ended.
_TELLING_CHUNKS = 3


class Reply:
    """Of a plain call, or of embeddings."""

    __slots__ = ("_result", "generations", "reading_seconds")

    def __init__(self, result: Any = None) -> None:
        found = getattr(result, "generations", None)
        self._result = None if found is None else result
        if found and type(found[0]) is list:
            found = [each for candidates in found for each in candidates]
        self.generations: list[Any] = found or []
        self.reading_seconds = 0.0  # spent waiting for chunks that then came: none went unseen

    def reported(self) -> Reading | None:
        return None if self._result is None else read_result(self._result)

    def estimated_tokens(self) -> int:
        text = "".join([generation.text for generation in self.generations])
        size = sum(map(_size, self.generations))
        return estimate_tokens(text) + max(size - len(text), 0) // 4

    def partial(self) -> Any:
        """The first candidate: a message, or a completion's text."""
        for generation in self.generations:
            return generation.__dict__.get("message") or generation.text
        return None

    def gist(self, *, with_tools: bool) -> Any:
        """A message with the reply's text, and its tool calls if asked or if it has no text."""
        return self.generations[0].message if self.generations else None


class StreamedReply(Reply):
    """A stream may have thousands of chunks, so no step here runs Python code for each."""

    __slots__ = ("_counted", "_least_tokens", "_passed_on", "texts")

    def __init__(self) -> None:
        super().__init__()
        self.texts: list[str] = []  # one for each chunk in `generations`
        self._counted = 0
        self._least_tokens = 0.0
        self._passed_on: int | None = None

    def withhold_last(self) -> None:
        """The last chunk is billed, but the program doesn't get it."""
        self._passed_on = len(self.generations) - 1

    def reported(self) -> Reading | None:
        chunks = self.generations
        between = chunks[_TELLING_CHUNKS:-_TELLING_CHUNKS]
        try:
            between = list(compress(between, map(_usage, between)))
        except AttributeError:  # a completion's chunks have no message
            between = []
        return read_chunks([*chunks[:_TELLING_CHUNKS], *between, *chunks[-_TELLING_CHUNKS:]])

    def least_tokens(self) -> int:
        """From below, so that an honest reply is never cut: a chunk or a word is a token."""
        texts, first = self.texts[self._counted :], self._counted
        text, silent = "".join(texts), texts.count("")
        spoken = len(texts) - silent
        if len(text) == spoken and text.isascii():
            self._least_tokens += spoken / 5  # some gateways stream letter by letter
        else:
            self._least_tokens += max(spoken, len(text.split()), len(text) // 8)
        if silent:  # reasoning, or a tool's arguments
            chunks = compress(self.generations[first:], map(operator.not_, texts))
            self._least_tokens += sum(max(1, size // 8) for size in map(_size, chunks) if size)
        self._counted += len(texts)
        return int(self._least_tokens)

    def estimated_tokens(self) -> int:
        return max(super().estimated_tokens(), self.least_tokens())

    def partial(self) -> Any:
        chunks = self.generations[: self._passed_on]
        if not chunks:
            return None
        if not hasattr(chunks[0], "message"):
            return "".join(self.texts[: self._passed_on])
        return _merged([chunk.message for chunk in chunks])

    def gist(self, *, with_tools: bool) -> Any:
        # Merging every chunk would cost as much as LangChain's own streaming does.
        if not self.generations:
            return None
        text, tool_calls = "".join(self.texts), []
        if with_tools or not text:
            messages = [chunk.message for chunk in self.generations]
            if asking := [each for each in messages if each.__dict__.get("tool_call_chunks")]:
                tool_calls = _merged(asking).tool_calls
        update = {"content": text, "tool_calls": tool_calls}
        return self.generations[0].message.model_copy(update=update)


def _size(generation: Any) -> int:
    message = getattr(generation, "message", None)
    return len(generation.text) if message is None else reply_text_size(message)


def _merged(chunks: list[Any]) -> Any:
    from langchain_core.messages import message_chunk_to_message

    first, *rest = chunks
    if all(type(chunk) is type(first) for chunk in rest) and hasattr(first, "tool_call_chunks"):
        return message_chunk_to_message(first + rest if rest else first)
    return message_chunk_to_message(functools.reduce(operator.add, chunks))
