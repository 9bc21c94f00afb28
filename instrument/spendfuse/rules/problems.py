"""Mistakes in a file that people write, and how they are worded."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import NamedTuple

# Keys and list positions, from the top of a file down to one value.
Place = tuple[str | int, ...]

_MOST_SHOWN = 100
_MOST_OPTIONS = 200


class Mistake(NamedTuple):
    place: Place
    message: str


class Problem(NamedTuple):
    line: int | None  # None: the file as a whole
    message: str


class RulesError(ValueError):
    """A file can't be used. Its text has one `file:line: message` for each mistake."""

    def __init__(self, source: str, problems: Iterable[Problem]) -> None:
        self.source = source
        self.problems = sorted(dict.fromkeys(problems), key=lambda problem: problem.line or 0)
        super().__init__(source, self.problems)

    def __str__(self) -> str:
        lines = [
            printable(f"{self.source}{f':{line}' if line else ''}: {message}")
            for line, message in self.problems[:_MOST_SHOWN]
        ]
        if len(self.problems) > _MOST_SHOWN:
            lines.append(f"{self.source}: and {len(self.problems) - _MOST_SHOWN:,} more mistakes")
        return "\n".join(lines)


def printable(text: str) -> str:
    """Spell out control characters, so that a file's text can't drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(word: object) -> str:
    """A user's word in a message. A URL in the wrong place may be a secret, so it is left out."""
    text = str(word)
    if "://" in text:
        return "(a URL)"
    return printable(f"`{text}`" if len(text) <= 60 else f"`{text[:57]}...`")


def listed(words: Iterable[str], conjunction: str = "or") -> str:
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def closest(word: str, options: Collection[str]) -> str | None:
    if len(options) > _MOST_OPTIONS or len(word) > 100:
        return None
    by_lower_case = {option.lower(): option for option in options}
    found = get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.66)
    return by_lower_case[found[0]] if found else None


def unknown(kind: str, word: object, options: Collection[str]) -> str:
    """Say that a word isn't known, with the one that was probably meant, or else the choice."""
    said = f"unknown {kind} {quoted(word)}"
    if meant := closest(str(word), options):
        return f"{said}: did you mean `{meant}`?"
    return f"{said}: use {listed(options)}" if 0 < len(options) <= 20 else said
