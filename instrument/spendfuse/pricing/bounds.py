"""Counts a text's tokens without a tokenizer: a bound from above, and a best guess.

Tokenizers split where the kind of character changes, so each byte is weighed by its own kind and
that of the byte before it. The weights were fitted to OpenAI's o200k vocabulary.
"""

from __future__ import annotations

import string
from collections.abc import Mapping
from functools import cached_property
from math import ceil

# What one of a provider's own tools, such as web search, may add to a request's input.
SERVER_TOOL_INPUT_TOKENS = 20_000

# At most 16 kinds, so that a pair of them fits one byte. A later kind overrides an earlier one.
_KINDS = {
    ".": bytes(range(128)),  # punctuation
    "a": string.ascii_lowercase.encode(),
    "x": b"jkqxz",  # rare in English, so a sign of a word that splits
    "A": string.ascii_uppercase.encode(),
    "0": string.digits.encode(),
    " ": b" ",
    "n": b"\r\n",
    "+": bytes(range(0x80, 0xC0)),  # any byte of a character but its first
    "L": bytes(range(0xC0, 0xCD)),  # accented Latin
    "G": bytes(range(0xCD, 0xE3)),  # Greek, Cyrillic, Arabic, Indic and more; typographic marks
    "C": bytes(range(0xE3, 0xF0)),  # Chinese, Japanese, Korean
    "E": bytes(range(0xF0, 0x100)),  # emoji
}
_ANY = "".join(_KINDS)
_KIND_OF = {byte: index for index, members in enumerate(_KINDS.values()) for byte in members}
_TO_KINDS = bytes(_KIND_OF[byte] for byte in range(256))
_PARTS_PER_TOKEN = 100
_REMEMBERED_TEXTS = 8_192


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


class _Scale:
    def __init__(self, pairs: Mapping[tuple[str, str], float], runs: Mapping[bytes, int]) -> None:
        """`pairs`: tokens by (kinds before, kinds of the byte), the last match winning."""
        self._pairs = pairs
        self._runs = [(run.translate(_TO_KINDS), tokens) for run, tokens in runs.items()]
        # A history is weighed again on every turn. Keyed by hash, so that no prompt is kept.
        self._remembered: dict[int, int] = {}

    @cached_property
    def _weights(self) -> bytes:
        weights = bytearray(256)
        for (befores, kinds), tokens in self._pairs.items():
            for before in befores:
                for kind in kinds:
                    pair = _ANY.index(before) << 4 | _ANY.index(kind)
                    weights[pair] = round(tokens * _PARTS_PER_TOKEN)
        return bytes(weights)

    def tokens(self, text: str) -> int:
        tokens = self._remembered.get(hash(text))
        if tokens is None:
            if len(self._remembered) >= _REMEMBERED_TEXTS:
                self._remembered.clear()
            tokens = self._remembered[hash(text)] = self._weigh(text)
        return tokens

    def _weigh(self, text: str) -> int:
        kinds = utf8(text).translate(_TO_KINDS)
        # One shift of a big integer puts each byte's kind beside that of the byte before it.
        number = int.from_bytes(kinds)
        pairs = (number | number >> 4).to_bytes(len(kinds))
        tokens = ceil(sum(pairs.translate(self._weights)) / _PARTS_PER_TOKEN)
        for run, run_tokens in self._runs:
            tokens += run_tokens * kinds.count(run)
        return tokens


# A token a byte is the worst there is. Only lower-case words and indentation count for less.
_BOUND = _Scale(
    pairs={
        (_ANY, _ANY): 1,
        ("ax", "a"): 0.2,
        ("ax", "x"): 0.7,
        (" ", "ax"): 0,  # a word shares its first token with the space before it
    },
    runs={b"    ": -2, b"a" * 16: 6},
)
_ESTIMATE = _Scale(
    pairs={
        (_ANY, "axA0"): 1,
        (" ", "ax"): 0.84,
        ("A", "ax"): 0.5,
        ("ax+", "a"): 0.04,
        ("ax+", "x"): 0.2,
        (" .n", "A"): 0.8,
        ("A", "A"): 0.15,
        ("ax0", "A"): 1.3,
        ("0", "0"): 0.33,
        (" ", "0"): 2,
        (_ANY, "."): 0.6,
        (" ", "."): 1,
        (".", "."): 0.12,
        (_ANY, "n"): 0.5,
        (" ", " "): 0.03,
        (_ANY, "L"): 1.6,
        (_ANY, "G"): 0.34,
        (_ANY, "C"): 0.8,
        (_ANY, "E"): 2.1,
    },
    runs={b"a" * 16: 3},
)

bound_tokens = _BOUND.tokens
estimate_tokens = _ESTIMATE.tokens
