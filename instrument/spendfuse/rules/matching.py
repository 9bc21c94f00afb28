"""Which calls a rule, an override or a kill is about."""

import fnmatch
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema

from spendfuse.rules.labels import Label
from spendfuse.rules.reading import one_or_list_schema, read_list, read_text

_WILDCARD = re.compile(r"[*?[]")


def _read_globs(value: object) -> tuple[str, ...]:
    globs = tuple(read_text(item) for item in read_list(value))
    if not globs:
        raise ValueError("an empty list matches nothing; give at least one value")
    return globs


Globs = Annotated[
    tuple[str, ...],
    BeforeValidator(_read_globs),
    WithJsonSchema(one_or_list_schema({"type": ["string", "number", "boolean"]})),
]
Match = dict[Label, Globs]


def matches(match: Mapping[str, tuple[str, ...]], labels: Mapping[str, str]) -> bool:
    """Whether every label named has one of its values. Only `""` matches a missing label."""
    for label, globs in match.items():
        value = labels.get(label, "")
        if value not in globs and not (value and _wildcards(globs)(value)):
            return False
    return True


def literal(value: str) -> str:
    """A glob that matches this value alone, whatever characters it holds."""
    return _WILDCARD.sub(r"[\g<0>]", value)


@lru_cache(maxsize=16_384)
def _wildcards(globs: tuple[str, ...]) -> Callable[[str], object]:
    patterns = [fnmatch.translate(glob) for glob in globs if _WILDCARD.search(glob)]
    return re.compile("|".join(patterns) or "(?!)").match
