from datetime import UTC, datetime

import pytest

from spendfuse.rules.windows import window_bounds


def epoch(text):
    return int(datetime.fromisoformat(text).timestamp())


@pytest.mark.parametrize(
    ("window", "zone", "start", "hours"),
    [
        ("day", "UTC", "2027-01-02T00:00Z", 24),
        ("day", "Europe/Berlin", "2027-03-28T00:00+01:00", 23),
        ("day", "Europe/Berlin", "2027-10-31T00:00+02:00", 25),
        ("day", "America/Havana", "2026-03-08T01:00-04:00", 23),  # has no midnight
        ("day", "America/Havana", "2026-11-01T00:00-04:00", 25),  # has two
        ("day", "Australia/Lord_Howe", "2026-10-04T00:00+10:30", 23.5),
        ("hour", "Asia/Kathmandu", "2027-01-02T09:00+05:45", 1),
        ("hour", "Europe/Berlin", "2027-10-31T02:00+02:00", 1),
        ("hour", "Europe/Berlin", "2027-10-31T02:00+01:00", 1),
        ("week", "America/New_York", "2026-12-28T00:00-05:00", 168),
        ("month", "UTC", "2028-02-01T00:00Z", 29 * 24),
        ("month", "Pacific/Kiritimati", "2026-12-01T00:00+14:00", 31 * 24),
        ("minute", "Asia/Kolkata", "2027-01-02T09:07+05:30", 1 / 60),
    ],
)
def test_a_window_holds_its_first_and_last_moment(window, zone, start, hours):
    bounds = (epoch(start), epoch(start) + round(hours * 3600))
    assert window_bounds(window, zone, bounds[0]) == bounds
    assert window_bounds(window, zone, bounds[1] - 0.001) == bounds


@pytest.mark.parametrize("zone", ["America/Santiago", "Australia/Lord_Howe", "Pacific/Chatham"])
@pytest.mark.parametrize("window", ["hour", "day", "week", "month"])
def test_windows_tile_a_year(window, zone):
    _, at = window_bounds(window, zone, datetime(2026, 1, 1, tzinfo=UTC).timestamp())
    while at < epoch("2027-01-01T00:00Z"):
        start, end = window_bounds(window, zone, at)
        assert start == at < end
        assert window_bounds(window, zone, end - 1) == (start, end)
        at = end
