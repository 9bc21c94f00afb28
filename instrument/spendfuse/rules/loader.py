"""A rules file to typed rules, or to every mistake in it."""

import os
from pathlib import Path

from pydantic import ValidationError

from spendfuse.rules.document import Document, Node, parse_document, read_file
from spendfuse.rules.model import RuleSet
from spendfuse.rules.reading import mistakes_in
from spendfuse.rules.references import broken_references


def load_rules(path: str | os.PathLike[str]) -> RuleSet:
    """Raises RulesError, also when the file can't be read."""
    return parse_rules(read_file(Path(path)), str(path))


def parse_rules(text: str | bytes, source: str = "rules") -> RuleSet:
    """Raises RulesError, whose lines start with `source`."""
    return read_rules(parse_document(text, source))


def read_rules(document: Document) -> RuleSet:
    root = without_anchor_holders(document.root)
    mistakes = []
    try:
        rules = RuleSet.model_validate(root.plain())
    except ValidationError as error:
        mistakes = mistakes_in(error)
    document.reject(mistakes, broken_references(root))
    return rules


def without_anchor_holders(root: Node) -> Node:
    """As in a Compose file, top-level keys that start with `x-` are there only to hold anchors."""
    if not isinstance(root.content, dict):
        return root
    pairs = {key: node for key, node in root.content.items() if not key.startswith("x-")}
    return root._replace(content=pairs)
