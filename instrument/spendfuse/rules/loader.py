"""A rules file to typed rules, or to every mistake in it."""

import os
from pathlib import Path

from pydantic import ValidationError

from spendfuse.rules.document import Document, parse_document, read_file
from spendfuse.rules.model import RuleSet
from spendfuse.rules.problems import Problem, RulesError
from spendfuse.rules.reading import mistakes_in
from spendfuse.rules.references import broken_references

MAX_RULES = 1000


def load_rules(path: str | os.PathLike[str]) -> RuleSet:
    """Raises RulesError, also when the file can't be read."""
    return parse_rules(read_file(Path(path)), str(path))


def parse_rules(text: str | bytes, source: str = "rules") -> RuleSet:
    """Raises RulesError, whose lines start with `source`."""
    return read_rules(parse_document(text, source))


def read_rules(document: Document) -> RuleSet:
    root = document.root
    if isinstance(root.content, dict):
        # As in a Compose file, keys that start with `x-` are there only to hold anchors.
        pairs = {key: node for key, node in root.content.items() if not key.startswith("x-")}
        root = root._replace(content=pairs)
    listing = root.child("rules")
    if listing and isinstance(listing.content, list) and len(listing.content) > MAX_RULES:
        advice = "one rule with `per` or `overrides` serves any number of tenants"
        raise RulesError(
            document.source, [Problem(listing.line, f"over {MAX_RULES:,} rules; {advice}")]
        )
    mistakes = []
    try:
        rules = RuleSet.model_validate(root.plain())
    except ValidationError as error:
        mistakes = mistakes_in(error)
    document.reject(mistakes, broken_references(root))
    return rules
