"""Calendar windows in a time zone."""

from datetime import date, datetime, time, timedelta
from functools import lru_cache
from typing import Literal, get_args
from zoneinfo import ZoneInfo

Window = Literal["minute", "hour", "day", "week", "month"]
WINDOWS: tuple[Window, ...] = get_args(Window)
WINDOW_SPELLINGS: dict[str, Window] = {
    **{window: window for window in WINDOWS},
    "minutely": "minute",
    "hourly": "hour",
    "daily": "day",
    "weekly": "week",
    "monthly": "month",
}


def window_bounds(window: Window, timezone: str, at_epoch_seconds: float) -> tuple[int, int]:
    """The start and end, in epoch seconds, of the window that holds a moment.

    Windows follow the zone's clock and leave no gaps: a day may have 23 or 25 hours, and an hour
    that the clock repeats is two windows. A week starts on Monday.
    """
    minute = int(at_epoch_seconds // 60) * 60
    if window == "minute":
        return minute, minute + 60
    return _bounds(window, timezone, minute - minute % _QUARTER_HOUR_SECONDS)


# Every zone's offset is a whole number of these, so no longer window starts inside one.
_QUARTER_HOUR_SECONDS = 900


@lru_cache(maxsize=4096)
def _bounds(window: Window, timezone: str, at: int) -> tuple[int, int]:
    zone = ZoneInfo(timezone)
    if window == "hour":
        start, end = at, at + _QUARTER_HOUR_SECONDS
        while datetime.fromtimestamp(start, zone).minute >= 15:
            start -= _QUARTER_HOUR_SECONDS
        while datetime.fromtimestamp(end, zone).minute >= 15:
            end += _QUARTER_HOUR_SECONDS
        return start, end
    today = datetime.fromtimestamp(at, zone).date()
    if window == "day":
        first, after = today, today + timedelta(days=1)
    elif window == "week":
        first = today - timedelta(days=today.weekday())
        after = first + timedelta(days=7)
    else:
        first = today.replace(day=1)
        after = (first + timedelta(days=31)).replace(day=1)
    return _midnight(first, zone), _midnight(after, zone)


def _midnight(day: date, zone: ZoneInfo) -> int:
    # fold=0 gives the first of a repeated midnight, and the moment of the jump for a skipped one.
    return int(datetime.combine(day, time(), zone).timestamp())
