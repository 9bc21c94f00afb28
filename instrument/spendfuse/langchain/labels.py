"""Reads a call's labels from a run's metadata and configuration."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from spendfuse.wire.labels import clean_label

if TYPE_CHECKING:
    from spendfuse.runtime import Policy


def label_text(value: object) -> str | None:
    """A value as a label. A record, such as a whole user, is none: it would be exported."""
    if type(value) is str:
        return clean_label(value)
    if value is None:
        return None
    if isinstance(value, Enum):
        return label_text(value.value)
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float) and (
        isinstance(value, Collection | BaseModel) or type(value).__str__ is object.__str__
    ):
        return None
    return clean_label(str(value))


def read_labels(
    policy: Policy, sources: Iterable[Mapping[str, Any] | None], found: dict[str, str]
) -> None:
    """Add to `found` each label that it lacks, from the first source that has it."""
    for source in filter(None, sources):
        if keys := policy.all_label_keys.intersection(source):
            for key, label in policy.labels_by_key:
                if key in keys and label not in found and (text := label_text(source[key])):
                    found[label] = text
