"""Times as people type them, and as JSON carries them."""

import re
import time
from datetime import datetime
from zoneinfo import ZoneInfo

from spendfuse.rules.measures import parse_duration_seconds
from spendfuse.rules.problems import quoted
from spendfuse.rules.windows import Window, window_bounds

_STARTS: dict[str, Window] = {
    "today": "day",
    "this hour": "hour",
    "this week": "week",
    "this month": "month",
}
# The `+` of an offset arrives as a space from a URL that was typed by hand.
_LOST_PLUS = re.compile(r"(\d[T ]\d\d:\d\d(?::[\d.]+)?) (\d\d:?\d\d)$")


def parse_time(text: str, timezone: str, now: float | None = None) -> float:
    """Epoch seconds of `7d`, `today`, `2027-01-01`, `2027-01-01 09:30`, ... Raises ValueError.

    A date or time with no offset is in the time zone.
    """
    now = time.time() if now is None else now
    word = " ".join(text.lower().split())
    if word == "now":
        return now
    if word in _STARTS:
        return window_bounds(_STARTS[word], timezone, now)[0]
    if word == "yesterday":
        return window_bounds("day", timezone, window_bounds("day", timezone, now)[0] - 1)[0]
    try:
        if re.fullmatch(r"\d{10}(\.\d+)?", word):
            return float(word)
        if re.match(r"\d{4}-\d\d|\d{8}(t|$)", word):
            iso = f"{word}-01" if len(word) == len("2027-01") else word.upper()
            moment = datetime.fromisoformat(_LOST_PLUS.sub(r"\1+\2", iso))
            return (
                moment if moment.tzinfo else moment.replace(tzinfo=ZoneInfo(timezone))
            ).timestamp()
        # A bare number could be days, seconds or a year.
        if re.search("[a-z]", word):
            return now - parse_duration_seconds(word.removeprefix("-").removesuffix(" ago"))
    except (ValueError, OverflowError):
        pass
    raise ValueError(
        f"{quoted(text)} is not a time; write one such as 7d, 12h, today, 2027-01-31 "
        "or 2027-01-31T09:30+01:00"
    )


def iso_time(epoch_seconds: float, timezone: str) -> str:
    return datetime.fromtimestamp(epoch_seconds, ZoneInfo(timezone)).isoformat()
