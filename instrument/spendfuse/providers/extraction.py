"""Reads a usage report by the table that genai-prices has for its format.

The library follows each of the table's paths from the root, which takes longer than all the rest
of a guarded call. Merged into one tree, the paths are followed only where the report has a count.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from spendfuse.pricing.catalog import price_list
from spendfuse.pricing.usage import Usage

if TYPE_CHECKING:
    from genai_prices.types import ArrayMatch


@dataclass(slots=True)
class _Node:
    """A place in a report."""

    usage_keys: list[str] = field(default_factory=list)  # what a count here adds to
    fields: dict[str, _Node] = field(default_factory=dict)
    items: list[tuple[ArrayMatch, _Node]] = field(default_factory=list)
    required: list[str] = field(default_factory=list)  # of `fields`

    def child(self, step: str | ArrayMatch) -> _Node:
        if isinstance(step, str):
            return self.fields.setdefault(step, _Node())
        if not (node := next((node for match, node in self.items if match == step), None)):
            self.items.append((step, node := _Node()))
        return node

    def gather(self, report: dict[str, Any], counts: dict[str, int]) -> None:
        for name, value in report.items():
            if not value or (node := self.fields.get(name)) is None:
                continue
            if isinstance(value, int | float):
                if value < 0:
                    raise ValueError(name)
                for key in node.usage_keys:
                    counts[key] = counts.get(key, 0) + int(value)
            elif isinstance(value, dict):
                node.gather(value, counts)
            elif isinstance(value, list):
                for match, item_node in node.items:
                    if item := _first(match, value):
                        item_node.gather(item, counts)


def _first(match: ArrayMatch, items: list[Any]) -> dict[str, Any] | None:
    for item in items:
        if isinstance(item, dict) and match.match.is_match(str(item.get(match.field))):
            return item
    return None


@functools.lru_cache(32)
def _tree(provider: str, flavor: str, _price_list_id: int) -> _Node:
    extractors = price_list().find_provider(None, provider, None).extractors or ()
    root = _Node()
    for mapping in next(each for each in extractors if each.api_flavor == flavor).mappings:
        path = [mapping.path] if isinstance(mapping.path, str) else mapping.path
        functools.reduce(_Node.child, path, root).usage_keys.append(mapping.dest)
        if mapping.required and len(path) == 1:
            root.required.append(str(path[0]))
    return root


def extract(
    provider: str, flavor: str, report: dict[str, Any], fees: dict[str, int] | None = None
) -> Usage | None:
    """The counts in `report`, plus `fees`; None if counts are missing or are not counts."""
    tree = _tree(provider, flavor, id(price_list()))
    for name in tree.required:
        if not isinstance(report.get(name), int | float):
            return None
    counts = {key: count for key, count in fees.items() if count} if fees else {}
    try:
        tree.gather(report, counts)
    except (ValueError, OverflowError):  # negative, NaN or infinite
        return None
    return Usage(
        counts.pop("input_tokens", 0),
        counts.pop("output_tokens", 0),
        counts.pop("cache_read_tokens", 0),
        counts.pop("cache_write_tokens", 0),
        counts.pop("output_reasoning_tokens", 0),
        counts or None,
    )
