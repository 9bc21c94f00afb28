"""What one check found."""

from typing import Literal, NamedTuple


class Verdict(NamedTuple):
    level: Literal["ok", "note", "fault"]
    topic: str
    text: str
    cure: str = ""
