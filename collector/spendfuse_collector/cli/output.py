"""Tables and JSON for the terminal, in which users' text stays text."""

import json
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import click

from spendfuse.rules.problems import printable


def safe_text(value: object) -> str:
    """With control characters spelt out, so that a label can't drive the terminal."""
    return printable(str(value))


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    right: Collection[str] = (),
    total: Sequence[object] | None = None,
    err: bool = False,
) -> None:
    """Aligned columns, never wrapped or cut. `right` names the headings of columns of figures."""
    lines = [[safe_text(cell) for cell in row] for row in (headings, *rows)]
    if total is not None:
        lines.append([safe_text(cell) for cell in total])
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]

    def aligned(cells: Sequence[str]) -> str:
        padded = []
        for heading, cell, width in zip(headings, cells, widths, strict=True):
            padding = " " * (width - _width(cell))
            padded.append(padding + cell if heading in right else cell + padding)
        return "  ".join(padded).rstrip()

    text = [aligned(cells) for cells in lines]
    for position in (0,) if total is None else (0, -1):
        text[position] = click.style(text[position], bold=True)
    click.echo("\n".join(text), err=err)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
    )
