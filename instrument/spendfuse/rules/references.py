"""Checks that the names in a rules file lead somewhere.

They read the document, not the typed rules, so that they run even when those have mistakes.
"""

from collections.abc import Iterator

from spendfuse.rules.document import Node
from spendfuse.rules.labels import BUILT_IN_LABELS, DEFAULT_LABEL_KEYS, LOCAL_SCOPES, read_label
from spendfuse.rules.problems import Problem, closest, quoted, unknown
from spendfuse.rules.reading import fold, read_words
from spendfuse.rules.windows import WINDOWS

_MEANT = {
    **{key: label for label, keys in DEFAULT_LABEL_KEYS.items() for key in keys},
    **dict.fromkeys(("request", "invocation", "trace"), "run"),
    **dict.fromkeys(("conversation", "thread"), "session"),
}


def broken_references(root: Node) -> Iterator[Problem]:
    labels = dict.fromkeys((*BUILT_IN_LABELS, *_pairs(root.child("labels"))))
    scopes = dict.fromkeys(LOCAL_SCOPES) | labels
    receivers = _pairs(root.child("receivers"))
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
        for line, word in _words((alert := rule.child("alert")) and alert.child("to")):
            if word not in receivers:
                advice = "" if receivers else ": add it under `receivers`"
                yield Problem(line, unknown("receiver", word, receivers) + advice)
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
    advice = f"declare it with `labels: {{{label}: METADATA_KEY}}`"
    if label in LOCAL_SCOPES:
        advice = "it can only go in `per`"
    elif label.lower() in WINDOWS:
        advice = f"did you mean `window: {label.lower()}`?"
    elif label.lower() in ("all", "global", "none"):
        advice = "leave `per` out for one account that all calls share"
    elif (meant := _MEANT.get(label) or closest(label, labels)) in labels:
        advice = f"did you mean `{meant}`? If not, {advice}"
    yield Problem(line, f"unknown label `{label}`: {advice}")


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
