"""YAML to plain values, with the line of each, inside fixed limits.

Every scalar stays text, so that `007`, `no` and `0.10` mean what was typed. PyYAML's loaders would
convert them, let a repeated key win silently, and follow aliases without bound; so this builds on
its parser's events.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from spendfuse.rules.problems import Mistake, Place, Problem, RulesError, closest, quoted
from spendfuse.rules.reading import fold

MAX_FILE_BYTES = 1024 * 1024
MAX_DEPTH = 20
# With every alias written out. A long text counts as several, so that it can't be multiplied.
MAX_VALUES = 100_000
_CHARACTERS_A_VALUE = 100

_MOST_KEYS_SEARCHED = 100
_NULLS = ("~", "null", "Null", "NULL")
_CURLY_QUOTES = tuple("\u2018\u2019\u201c\u201d\u201e")
# What the line that YAML stopped at shows, and the cure. The line itself may hold a secret.
_SYNTAX_ADVICE = (
    (r"^ *\t|^ *-\t", "indent with spaces, not tabs"),
    (r"^[^#]*\u00a0", "replace the no-break spaces with plain ones"),
    (r"^```", "remove the Markdown fence, at both ends of the file"),
    (r"^(<{7}|={7}|>{7})", "resolve this merge conflict"),
    (r"[{\[].*[\s\[]\$\{", 'inside braces, put a variable in quotes: "${NAME}"'),
    (r"[\s\[,]\*", 'put a value that starts with * in quotes: "*"'),
    (r"[\s\[,][@%`]", "put a value that starts with @, % or ` in quotes"),
    (r"^[ -]*\w+:[^\s/]", "put a space after the colon"),
    (r"^ *-\w", "put a space after the dash"),
    (r"^[^{#]*: [^{#]*: ", "put inner pairs in braces, or on lines of their own"),
)


class Node(NamedTuple):
    line: int
    content: "str | list[Node] | dict[str, Node] | None"
    size: int
    depth: int = 0
    bare: bool = False  # a scalar typed without quotes

    def plain(self) -> Any:
        if isinstance(self.content, dict):
            return {key: node.plain() for key, node in self.content.items()}
        if isinstance(self.content, list):
            return [node.plain() for node in self.content]
        return self.content

    def child(self, step: str | int) -> "Node | None":
        """The value at a key, in whatever case or near spelling it was typed, or at a position."""
        if isinstance(self.content, list) and isinstance(step, int):
            items: list[Node] = self.content
            return items[step] if step < len(items) else None
        if isinstance(self.content, dict) and isinstance(step, str):
            pairs: dict[str, Node] = self.content
            if step in pairs:
                return pairs[step]
            if len(pairs) > _MOST_KEYS_SEARCHED:
                return None
            typed = {fold(key): node for key, node in pairs.items()}
            return typed.get(step) or typed.get(closest(step, typed) or "")
        return None


@dataclass(frozen=True)
class Document:
    source: str
    root: Node
    problems: list[Problem]  # those that didn't stop the reading

    def line_of(self, place: Place) -> int:
        """The line of a value, or of the nearest one around it."""
        node = self.root
        for step in place:
            if (child := node.child(step)) is None:
                break
            node = child
        return node.line

    def reject(self, mistakes: Iterable[Mistake], others: Iterable[Problem] = ()) -> None:
        """Raise the document's own problems and all these, if there are any."""
        reported = {problem.line for problem in self.problems}
        problems = [
            Problem(line, message)
            for place, message in mistakes
            # What is left of a line that couldn't be read would only cause confusing echoes.
            if (line := self.line_of(place)) not in reported or message.startswith("unknown")
        ]
        problems += others
        if self.problems or problems:
            raise RulesError(self.source, [*self.problems, *problems]) from None


def read_file(path: Path) -> bytes:
    """At most one byte more than a document may have."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RulesError(str(path), [Problem(None, f"can't be read: {error.strerror}")]) from None


def parse_document(text: str | bytes, source: str) -> Document:
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    if len(data) > MAX_FILE_BYTES:
        raise RulesError(source, [Problem(None, "is larger than the limit of 1 MiB")])
    builder = _Builder(source, yaml.parse(data, getattr(yaml, "CBaseLoader", yaml.BaseLoader)))
    try:
        return Document(source, builder.build(), builder.problems)
    except yaml.MarkedYAMLError as error:
        problem = _syntax_problem(error, data)
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        problem = Problem(
            line, f"this is not plain text in UTF-8 ({error.reason}); save it as that"
        )
    raise RulesError(source, [*builder.problems, problem])


def _syntax_problem(error: yaml.MarkedYAMLError, data: bytes) -> Problem:
    lines = [line.decode(errors="replace") for line in data.splitlines()]
    marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
    for number in (*marks, marks[0] - 1):
        for pattern, advice in _SYNTAX_ADVICE:
            if 0 <= number < len(lines) and re.search(pattern, lines[number][:300]):
                return Problem(number + 1, f"this is not valid YAML: {advice}")
    if "nesting" in (error.problem or ""):
        return Problem(marks[0] + 1, f"nested more than {MAX_DEPTH} deep")
    if re.search("flow|quoted", error.context or ""):
        advice = "check that the brackets and quotes that open here are closed"
        return Problem(marks[-1] + 1, f"this is not valid YAML ({error.problem}): {advice}")
    line = marks[-1] if "simple key" in (error.context or "") else marks[0]
    advice = "check the indentation, and the colon after each key"
    return Problem(min(line + 1, len(lines)), f"this is not valid YAML ({error.problem}): {advice}")


class _Builder:
    def __init__(self, source: str, events: Iterator[Any]) -> None:
        self.source = source
        self.events = events
        self.problems: list[Problem] = []
        self.anchors: dict[str, Node] = {}
        self.size = 0

    def build(self) -> Node:
        roots = [
            self._node(next(self.events), 0)
            for event in self.events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        roots = [root for root in roots if root.content not in ("", None)]
        if len(roots) > 1:
            self.problems.append(Problem(roots[1].line, "a second document starts; remove `---`"))
        return roots[0] if roots else Node(1, {}, 0)

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if (node := self.anchors.get(event.anchor or "")) is None:
                message = "this alias has no anchor above it; if it is a glob, put it in quotes"
                raise RulesError(self.source, [*self.problems, Problem(line, message)])
            self._count(line, node.size, depth + node.depth)
            return node
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            self.problems.append(Problem(line, "YAML tags aren't read; put text with ! in quotes"))
        size_before = self.size
        self._count(line, 1 + len(getattr(event, "value", "")) // _CHARACTERS_A_VALUE, depth)
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event.value, line, bare=not event.style)
        else:
            content: list[Node] | dict[str, Node]
            if isinstance(event, yaml.SequenceStartEvent):
                children = content = [self._node(item, depth + 1) for item in self._until_end()]
            else:
                content = self._pairs(depth + 1, in_braces=bool(event.flow_style))
                children = list(content.values())
            below = max((child.depth for child in children), default=0)
            node = Node(line, content, self.size - size_before, below + 1)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def _scalar(self, text: str, line: int, *, bare: bool) -> Node:
        if bare and text.startswith(_CURLY_QUOTES):
            self.problems.append(
                Problem(line, 'curly quotes are text to YAML; use straight ones: "')
            )
        elif bare and (text.startswith("\u00a0") or ":\u00a0" in text):
            self.problems.append(Problem(line, "replace the no-break spaces with plain ones"))
        content = None if bare and text in _NULLS else text
        return Node(line, content, 1 + len(text) // _CHARACTERS_A_VALUE, bare=bare)

    def _pairs(self, depth: int, *, in_braces: bool) -> dict[str, Node]:
        pairs: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        previous = ""
        for event in self._until_end():
            key_node = self._node(event, depth)
            value = self._node(next(self.events), depth)
            key, line = key_node.content, event.start_mark.line + 1
            blank = value.bare and value.content == ""
            if not isinstance(key, str):
                self.problems.append(Problem(line, "a key must be text; put it in quotes"))
            elif key == "<<" and key_node.bare:
                merged = self._merged(value, line) | merged
            elif key in pairs:
                message = f"duplicate key {quoted(key)}: it is also on line {pairs[key].line}"
                self.problems.append(Problem(line, message))
            elif blank and in_braces:
                self.problems.append(Problem(line, _without_value(key, previous)))
            else:
                if blank and depth > 1:
                    self.problems.append(Problem(line, f"{quoted(key)} has no value"))
                pairs[key] = value._replace(line=line, content=None if blank else value.content)
            previous = value.content if isinstance(value.content, str) else ""
        own = set(map(fold, pairs)) if merged else set()
        return {key: node for key, node in merged.items() if fold(key) not in own} | pairs

    def _merged(self, value: Node, line: int) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        for node in reversed(value.content) if isinstance(value.content, list) else [value]:
            if isinstance(node.content, dict):
                merged |= node.content
            else:
                self.problems.append(Problem(line, "`<<` merges pairs, as in `<<: *defaults`"))
        return merged

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def _count(self, line: int, size: int, depth: int) -> None:
        self.size += size
        if depth > MAX_DEPTH:
            raise RulesError(self.source, [Problem(line, f"nested more than {MAX_DEPTH} deep")])
        if self.size > MAX_VALUES:
            message = f"with any aliases written out, there are over {MAX_VALUES:,} keys and values"
            raise RulesError(self.source, [Problem(line, message)])


def _without_value(key: str, previous_value: str) -> str:
    """Explain a lone word inside braces, where a comma ends a value."""
    if re.fullmatch(r"\$?[\d.]{1,20}", previous_value) and re.fullmatch(r"\d[\w.$ ]{0,20}", key):
        typed = f"{previous_value},{key}"
        thousands = re.match(r"\d{3}(?!\d)", key) and previous_value.lstrip("$") != "0"
        meant = previous_value + key if thousands else f"{previous_value.replace('.', '')}.{key}"
        return f"`{typed}` is ambiguous inside braces, where a comma ends a value: write {meant}"
    if found := re.match(r"(\w+):(?!//)", key):
        return f"put a space after the colon of `{found[1]}:`"
    return "a word inside these braces has no value: write `key: value`, or a list as `key: [a, b]`"
