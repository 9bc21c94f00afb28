"""A reply as far as it has come: its size, its usage, and what the program can be handed of it."""

from __future__ import annotations

import functools
import operator
from typing import Any

from spendfuse.langchain.prompts import reply_text_size
from spendfuse.langchain.reported import read_chunks, read_result
from spendfuse.pricing.bounds import estimate_tokens
from spendfuse.pricing.usage import Reading


class Reply:
    """Of a plain call, or of embeddings."""

    reading_seconds = 0.0  # spent waiting for chunks that then came, so that none went unseen

    def __init__(self, result: Any = None) -> None:
        self._result = result if hasattr(result, "generations") else None

    def reported(self) -> Reading | None:
        return None if self._result is None else read_result(self._result)

    def generations(self) -> list[Any]:
        found = [] if self._result is None else self._result.generations
        return (
            [each for group in found for each in group]
            if found and type(found[0]) is list
            else found
        )

    def estimated_tokens(self) -> int:
        generations = self.generations()
        text = "".join([generation.text for generation in generations])
        size = sum(map(_size, generations))
        return estimate_tokens(text) + max(size - len(text), 0) // 4

    def partial(self) -> Any:
        """The first candidate: a message, or a completion's text."""
        for generation in self.generations():
            return generation.__dict__.get("message", generation.text)
        return None

    def gist(self) -> Any:
        """A message with at least the reply's text and tool calls."""
        return self.partial()


class StreamedReply(Reply):
    def __init__(self) -> None:
        self.chunks: list[Any] = []
        self._counted = 0
        self._least_tokens = 0.0
        self._passed_on: int | None = None

    def withhold_last(self) -> None:
        """The last chunk is billed, but the program doesn't get it."""
        self._passed_on = len(self.chunks) - 1

    def reported(self) -> Reading | None:
        telling = [
            chunk
            for chunk in self.chunks[:-1]
            if (fields := chunk.__dict__)["generation_info"]
            or ("message" in fields and fields["message"].__dict__.get("usage_metadata"))
        ]
        return read_chunks(telling + self.chunks[-1:])

    def generations(self) -> list[Any]:
        return self.chunks

    def least_tokens(self) -> int:
        """From below, so that an honest reply is never cut: a chunk or a word is a token."""
        for chunk in self.chunks[self._counted :]:
            if len(text := chunk.text) == 1 and text.isascii():
                self._least_tokens += 0.2  # some gateways stream letter by letter
            elif size := _size(chunk):
                self._least_tokens += max(1, len(text.split()), size // 8)
        self._counted = len(self.chunks)
        return int(self._least_tokens)

    def estimated_tokens(self) -> int:
        return max(super().estimated_tokens(), self.least_tokens())

    def partial(self) -> Any:
        chunks = self.chunks[: self._passed_on]
        if not chunks:
            return None
        if not hasattr(chunks[0], "message"):
            return "".join([chunk.text for chunk in chunks])
        return _merged([chunk.message for chunk in chunks])

    def gist(self) -> Any:
        # Merging every chunk would cost as much as LangChain's own streaming does.
        if not self.chunks:
            return None
        texts = list(map(_text, self.chunks))
        messages = map(_message, self.chunks)
        asking = [message for message in messages if message.__dict__.get("tool_call_chunks")]
        update = {"content": "".join(texts), "tool_calls": asking and _merged(asking).tool_calls}
        return self.chunks[0].message.model_copy(update=update)


_text, _message = operator.attrgetter("text"), operator.attrgetter("message")


def _size(generation: Any) -> int:
    message = getattr(generation, "message", None)
    return len(generation.text) if message is None else reply_text_size(message)


def _merged(chunks: list[Any]) -> Any:
    from langchain_core.messages import message_chunk_to_message

    first, *rest = chunks
    if all(type(chunk) is type(first) for chunk in rest) and hasattr(first, "tool_call_chunks"):
        return message_chunk_to_message(first + rest if rest else first)
    return message_chunk_to_message(functools.reduce(operator.add, chunks))
