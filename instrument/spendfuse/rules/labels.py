"""The labels that every rules file knows, and what a label may be called."""

import re
from typing import Annotated, Final

from pydantic import BeforeValidator

from spendfuse.rules.measures import MEASURES
from spendfuse.rules.problems import quoted
from spendfuse.rules.reading import fold, read_text
from spendfuse.rules.windows import WINDOWS

LOCAL_SCOPES: Final = ("call", "run", "process")
# Spendfuse works these out itself.
OBSERVED_LABELS = ("service", "model", "provider", "stage", "node")
DEFAULT_LABEL_KEYS = {
    "tenant": ("tenant", "tenant_id"),
    "user": ("user", "user_id"),
    "session": ("session", "session_id", "thread_id"),
}
BUILT_IN_LABELS = (*DEFAULT_LABEL_KEYS, *OBSERVED_LABELS)
# Labels stand beside these words in the queries and rows of reports.
_REPORT_WORDS = ("by", "since", "until", "limit", "offset", "refused", "unpriced", "estimated_usd")


def read_label(value: object) -> str:
    name = read_text(value).strip()
    if fold(name) in (*BUILT_IN_LABELS, *LOCAL_SCOPES):
        return fold(name)
    if not re.fullmatch(r"[^\W\d][\w.-]{0,63}(?<![.-])", name):
        raise ValueError(
            f"{quoted(name)} can't be a label: use up to 64 letters, digits and `_`, "
            "with `-` or `.` only between them, and no digit first"
        )
    return name


def read_declared_label(value: object) -> str:
    """A label under `labels`, which says where it is read from."""
    name = read_label(value)
    if name in OBSERVED_LABELS:
        raise ValueError(f"Spendfuse sets `{name}` itself; it can't be read from metadata")
    if name in (*LOCAL_SCOPES, *MEASURES, *WINDOWS, *_REPORT_WORDS):
        raise ValueError(f"`{name}` has a meaning of its own; give the label another name")
    return name


Label = Annotated[str, BeforeValidator(read_label)]
