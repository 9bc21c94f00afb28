"""Counts a text's tokens without a tokenizer: a bound from above, and a best guess."""

from __future__ import annotations

import string
from math import ceil

# What one of a provider's own tools, such as web search, may add to a request's input.
SERVER_TOOL_INPUT_TOKENS = 20_000

_CHEAP = (string.ascii_lowercase + " ").encode()


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def bound_tokens(text: str) -> int:
    data = utf8(text)
    dear = len(data.translate(None, _CHEAP))
    return ceil(dear + 0.36 * (len(data) - dear))


def estimate_tokens(text: str) -> int:
    data = utf8(text)
    dear = len(data.translate(None, _CHEAP))
    return ceil(0.5 * dear + 0.2 * (len(data) - dear))
