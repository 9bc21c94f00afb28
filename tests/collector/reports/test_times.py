from datetime import datetime

import pytest

from spendfuse_collector.reports.times import iso_time, parse_time

ZONE = "Asia/Kolkata"
NOW = datetime.fromisoformat("2027-03-10T12:00+05:30").timestamp()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("7d", "2027-03-03T12:00"),
        ("90 min ago", "2027-03-10T10:30"),
        ("Today", "2027-03-10T00:00"),
        ("yesterday", "2027-03-09T00:00"),
        ("this month", "2027-03-01T00:00"),
        ("now", "2027-03-10T12:00"),
        ("2027-01", "2027-01-01T00:00"),
        (" 2027-01-31 ", "2027-01-31T00:00"),
        ("2027-01-31 09:30", "2027-01-31T09:30"),
        ("2027-01-31T00:00:00Z", "2027-01-31T05:30"),
        ("2027-01-31T00:00:00 01:00", "2027-01-31T04:30"),
        ("1800000000", "2027-01-15T13:30"),
    ],
)
def test_times_are_read_as_people_type_them(typed, meant):
    assert iso_time(parse_time(typed, ZONE, NOW), ZONE) == f"{meant}:00+05:30"


@pytest.mark.parametrize("typed", ["7", "2027", "01/02/2027", "2027-02-30", "soon", "9999y"])
def test_what_is_ambiguous_or_wrong_gets_examples(typed):
    with pytest.raises(ValueError, match="such as 7d"):
        parse_time(typed, ZONE, NOW)
