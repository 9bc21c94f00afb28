"""Tells a model request from a client's other traffic (tokens, uploads), by its path."""

from __future__ import annotations

import functools
import re

from spendfuse.providers.bedrock import ConverseReply, InvokeReply
from spendfuse.providers.formats import (
    AnthropicReply,
    ChatReply,
    EmbeddingsReply,
    Reply,
    ResponsesReply,
)
from spendfuse.providers.gemini import GeminiReply, InteractionsReply

_ROUTES: tuple[tuple[str, type[Reply]], ...] = (
    (r"/completions", ChatReply),
    (r"/responses", ResponsesReply),
    (r"/v1/messages|:(streamR|r)awPredict", AnthropicReply),
    (r":(streamG|g)enerateContent", GeminiReply),
    (r"/interactions", InteractionsReply),
    (r"/embeddings", EmbeddingsReply),
    (r"/model/.+/converse(-stream)?", ConverseReply),
    (r"/model/.+/invoke(-with-response-stream)?", InvokeReply),
    # Ollama, Cohere, and Google's embeddings: counted and closed, but read through LangChain.
    (r"/(api|v[12])/(chat|generate|embed)|:(embedContent|batchEmbedContents|predict)", Reply),
)


@functools.lru_cache(256)
def reply_format(method: str, path: str) -> type[Reply] | None:
    if method.upper() != "POST":
        return None
    return next((kind for ending, kind in _ROUTES if re.search(f"({ending})/?$", path)), None)
