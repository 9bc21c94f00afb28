"""Checks that the names in a rules file lead somewhere.

They read the document, not the typed rules, so that they run even when those have mistakes.
"""

from collections.abc import Iterator

from spendfuse.rules.document import Node
from spendfuse.rules.labels import (
    BUILT_IN_LABELS,
    DEFAULT_LABEL_KEYS,
    LOCAL_SCOPES,
    read_declared_label,
    read_label,
)
from spendfuse.rules.problems import Problem, quoted, unknown
from spendfuse.rules.reading import fold, read_words
from spendfuse.rules.windows import WINDOW_SPELLINGS

_MEANT = {
    **{key: label for label, keys in DEFAULT_LABEL_KEYS.items() for key in keys},
    **dict.fromkeys(("request", "invocation", "trace"), "run"),
    **dict.fromkeys(("conversation", "thread"), "session"),
}
# One letter from a built-in name, yet likely to be meant.
_WORDS_OF_THEIR_OWN = ("mode", "code", "note", "state", "lesson")
_MOST_LABELS_COMPARED = 200


def broken_references(root: Node) -> Iterator[Problem]:
    labels = dict.fromkeys((*BUILT_IN_LABELS, *_pairs(root.child("labels"))))
    scopes = dict.fromkeys(LOCAL_SCOPES) | labels
    yield from _check_match(root.child("require"), labels)
    first_lines: dict[str, int] = {}
    for rule in _items(root.child("rules")):
        if (name := rule.child("name")) and isinstance(name.content, str):
            if (text := name.content.strip()) in first_lines:
                message = f"duplicate rule name {quoted(text)}: it is also on line"
                yield Problem(name.line, f"{message} {first_lines[text]}")
            first_lines.setdefault(text, name.line)
        for line, word in _words(rule.child("per")):
            yield from _check_label(line, word, scopes)
        for section in (rule, *_items(rule.child("overrides"))):
            yield from _check_match(section.child("match"), labels)
    # With no receiver at all there is none to mistake it for, and the limits should still hold.
    if receivers := _pairs(root.child("receivers")):
        for rule in _items(root.child("rules")):
            for line, word in _words((alert := rule.child("alert")) and alert.child("to")):
                if word not in receivers:
                    yield Problem(line, unknown("receiver", word, receivers))
    for key, node in _pairs(root).items():
        if fold(key) != "receivers":
            yield from _misplaced_variables(node)


def _check_match(match: Node | None, labels: dict[str, None]) -> Iterator[Problem]:
    seen = set()
    for label, values in _pairs(match).items():
        if fold(label) in BUILT_IN_LABELS and fold(label) in seen:
            yield Problem(values.line, f"`{fold(label)}` is given twice; list its values together")
        seen.add(fold(label))
        yield from _check_label(values.line, label, labels)
        if values.bare and isinstance(values.content, str) and "," in values.content:
            advice = "write a list in brackets, or one value in quotes"
            yield Problem(values.line, f"{quoted(values.content)} is ambiguous: {advice}")


def _check_label(line: int, word: str, labels: dict[str, None]) -> Iterator[Problem]:
    try:
        label = read_label(word)
    except ValueError:
        return  # the typed rules report it
    if label in labels:
        return
    if label in LOCAL_SCOPES:
        advice = "it can only go in `per`"
    elif window := WINDOW_SPELLINGS.get(label.lower()):
        advice = f"did you mean `window: {window}`?"
    elif label.lower() in ("all", "global", "none", "total"):
        advice = "leave `per` out for one account that all calls share"
    elif meant := _mistaken_for(label, labels):
        advice = f"did you mean `{meant}`? If not, declare it with `labels: {{{label}: {label}}}`"
    else:
        try:
            read_declared_label(label)
        except ValueError as error:
            yield Problem(line, str(error))
        return
    yield Problem(line, f"unknown label `{label}`: {advice}")


def _mistaken_for(label: str, labels: dict[str, None]) -> str | None:
    """The known label that an undeclared one is another word for, or one slip away from."""
    word = fold(label)
    if word in _WORDS_OF_THEIR_OWN or len(labels) > _MOST_LABELS_COMPARED:
        return None
    spellings = {**_MEANT, **{fold(known): known for known in labels}}
    near = (known for typed, known in spellings.items() if _one_slip_apart(word, typed))
    return next((known for known in near if known in labels), None)


def _one_slip_apart(one: str, other: str) -> bool:
    """The same but for one letter added, dropped or changed, or two that are swapped."""
    while one and one[:1] == other[:1]:
        one, other = one[1:], other[1:]
    swapped = one[:2] == other[1::-1] and one[2:] == other[2:]
    return swapped or one[1:] in (other, other[1:]) or one == other[1:]


def _misplaced_variables(node: Node) -> Iterator[Problem]:
    if any("${" in text for text in (node.content, *_pairs(node)) if isinstance(text, str)):
        message = "a `${VARIABLE}` is only read under `receivers`; write the value itself here"
        yield Problem(node.line, message)
    for child in (*_items(node), *_pairs(node).values()):
        yield from _misplaced_variables(child)


def _pairs(node: Node | None) -> dict[str, Node]:
    return node.content if node and isinstance(node.content, dict) else {}


def _items(node: Node | None) -> list[Node]:
    return node.content if node and isinstance(node.content, list) else []


def _words(node: Node | None) -> Iterator[tuple[int, str]]:
    for item in _items(node) or ([node] if node else []):
        if isinstance(item.content, str):
            yield from ((item.line, word.strip()) for word in read_words(item.content))
