"""Shortens a history or a retriever's documents to fit a limit. Inputs are never changed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from math import inf
from typing import TYPE_CHECKING, Any

from spendfuse.langchain.content import Role, role_of
from spendfuse.langchain.prompts import measure, measure_messages
from spendfuse.pricing.bounds import estimate_tokens

if TYPE_CHECKING:
    from langchain_core.documents import Document
    from langchain_core.messages import BaseMessage

# As `get_buffer_string` writes it.
_QUESTION = re.compile(r"^Human: ", re.MULTILINE)


def trim_history(
    messages: list[BaseMessage],
    kwargs: Mapping[str, Any],
    max_tokens: int | None,
    max_messages: int | None,
) -> list[BaseMessage] | None:
    """The same list if it fits, else a shorter one, or None if no valid history fits.

    System messages, the latest question and the agent's latest step always stay. Then come as
    many of the steps since that question as fit, and then of the whole exchanges before it.
    """
    token_room = inf if max_tokens is None else max_tokens
    message_room = inf if max_messages is None else max_messages
    if len(messages) <= message_room and (
        max_tokens is None or measure(messages, kwargs).quick_bound <= max_tokens
    ):
        return messages

    roles = [role_of(message) for message in messages]
    token_room -= measure([], kwargs).estimate()
    kept: list[int] = []
    for group in _by_importance(roles):
        message_room -= len(group)
        if max_tokens is not None:
            token_room -= measure_messages([messages[index] for index in group]).estimate()
        if token_room < 0 or message_room < 0:
            return [messages[index] for index in sorted(kept)] or None
        kept += group
    return messages


def _by_importance(roles: Sequence[Role]) -> Iterator[list[int]]:
    """Groups of positions that stay or go together. The first is the least that can be sent."""
    question = next((i for i in reversed(range(len(roles))) if roles[i] == "question"), -1)
    least = [index for index, role in enumerate(roles) if role == "system" or index == question]
    steps = _newest_first(roles, range(question + 1, len(roles)), opens="reply")
    # Without its latest step, an agent would ask for the same tool again for ever.
    yield least + next(steps, [])
    yield from steps
    yield from _newest_first(roles, range(question), opens="question")


def _newest_first(roles: Sequence[Role], positions: range, opens: Role) -> Iterator[list[int]]:
    group: list[int] = []
    for index in reversed(positions):
        if roles[index] != "system":
            group.append(index)
        if roles[index] == opens:
            yield group
            group = []
    if group:
        yield group


def trim_pasted_history(text: str, excess_tokens: int) -> str | None:
    """Drop the oldest exchanges from a history that buffer memory has pasted into one text.

    What stands before the first exchange stays, and so does the last. None if that isn't enough.
    """
    starts = [found.start() for found in _QUESTION.finditer(text)]
    for start, end in pairwise(starts):
        excess_tokens -= estimate_tokens(text[start:end]) - 1  # an estimate is rounded up
        if excess_tokens <= 0:
            return text[: starts[0]] + text[end:]
    return None


def documents_tokens(documents: Sequence[Document]) -> int:
    return sum(estimate_tokens(document.page_content) for document in documents)


def trim_documents(documents: list[Document], max_tokens: int) -> list[Document]:
    """The best documents that fit whole: a retriever returns its best first.

    If even the first is too long, a copy of its beginning is better than no context at all.
    """
    room = max_tokens
    for index, document in enumerate(documents):
        room -= estimate_tokens(document.page_content)
        if room < 0:
            return documents[:index] or _beginning(document, max_tokens)
    return documents


def _beginning(document: Document, max_tokens: int) -> list[Document]:
    text = document.page_content
    while (tokens := estimate_tokens(text)) > max_tokens:
        text = text[: int(len(text) * 0.98 * max_tokens / tokens)]
    return [document.model_copy(update={"page_content": text})] if text else []
