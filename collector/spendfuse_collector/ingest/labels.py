"""Finds a span's labels among its attributes."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from spendfuse.rules.labels import BUILT_IN_LABELS, read_declared_label
from spendfuse.wire.attributes import LABEL_PREFIX
from spendfuse.wire.labels import MAX_LABELS, clean_label
from spendfuse_collector.ingest.dialects import (
    LABEL_ATTRIBUTES,
    LABEL_METADATA_KEYS,
    METADATA_OBJECTS,
    METADATA_PREFIXES,
)
from spendfuse_collector.ingest.limits import MAX_JSON_ATTRIBUTE_CHARS
from spendfuse_collector.ingest.otlp import Attributes


class Source(NamedTuple):
    label: str
    attribute: str
    json_key: str | None = None  # when the attribute holds a JSON object


def label_sources(
    keys: Collection[str], label_keys: Mapping[str, tuple[str, ...]], *, explicit_only: bool
) -> list[Source]:
    """Where the labels of a span with these attribute names may be, best first."""
    explicit = [key.removeprefix(LABEL_PREFIX) for key in keys if key.startswith(LABEL_PREFIX)]
    # Those that rules can name are kept first.
    known = {*BUILT_IN_LABELS, *label_keys}
    others = sorted(name for name in explicit if name not in known and _is_label(name))
    kept = [name for name in explicit if name in known]
    kept += others[: max(MAX_LABELS - len(kept), 0)]
    sources = [Source(name, LABEL_PREFIX + name) for name in kept]
    if explicit_only:
        return sources
    for label in {**label_keys, **LABEL_METADATA_KEYS}:
        for key in (*label_keys.get(label, ()), *LABEL_METADATA_KEYS.get(label, ())):
            sources += [Source(label, prefix + key) for prefix in METADATA_PREFIXES]
            sources += [Source(label, attribute, key) for attribute in METADATA_OBJECTS]
        sources += [Source(label, attribute) for attribute in LABEL_ATTRIBUTES.get(label, ())]
    return [source for source in sources if source.attribute in keys]


def read_labels(attributes: Attributes, sources: list[Source]) -> dict[str, str]:
    labels: dict[str, str] = {}
    objects: dict[str, dict[str, Any]] = {}
    for label, attribute, json_key in sources:
        if label not in labels:
            value = attributes[attribute]
            if json_key:
                if attribute not in objects:
                    objects[attribute] = json_object(value)
                value = objects[attribute].get(json_key)
            if text := clean_label(value) if type(value) is str else as_text(value):
                labels[label] = text
    return labels


def as_text(value: Any) -> str | None:
    """A scalar as text that can be stored. Odd text is mended, so that its call still counts."""
    if type(value) is str:
        return clean_label(value) or None
    if isinstance(value, bool):
        return "true" if value else "false"
    return clean_label(str(value)) if isinstance(value, int | float) else None


def json_object(value: Any) -> dict[str, Any]:
    """Empty for anything but a JSON object of a bearable size."""
    if not isinstance(value, str) or len(value) > MAX_JSON_ATTRIBUTE_CHARS:
        return {}
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _is_label(name: str) -> bool:
    try:
        return read_declared_label(name) == name
    except ValueError:
        return False
