from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from spendfuse_collector.web import figures
from spendfuse_collector.web.forecast import project_month
from spendfuse_collector.web.selection import Period

USD = 10**9
BERLIN = ZoneInfo("Europe/Berlin")


@pytest.mark.parametrize(
    ("word", "arguments", "text"),
    [
        (figures.compact, [9_999], "9,999"),
        (figures.compact, [12_440], "12.4K"),
        (figures.compact, [999_999], "1M"),
        (figures.percent, [1, 1000], "<1%"),
        (figures.percent, [999, 1000], "99%"),
        (figures.percent, [25, 2], "1,250%"),
        (figures.percent, [0, 0], "0%"),
        (figures.width, [3, 2], "100.00%"),
        (figures.duration, [0.34], "340 ms"),
        (figures.duration, [59.9], "1 min"),
        (figures.duration, [12_000], "3 h 20 min"),
        (figures.duration, [86_399], "1 d"),
        (figures.cost, [USD, 1], "$1.00+"),
        (figures.with_code, ["<i> `a<b` `"], "&lt;i&gt; <code>a&lt;b</code> `"),
    ],
)
def test_figures_are_worded_for_a_glance(word, arguments, text):
    assert word(*arguments) == text


def test_a_day_on_which_the_clocks_go_back_has_25_bars():
    since = datetime(2026, 10, 25, tzinfo=BERLIN)
    period = Period("", since, since + timedelta(1), "hour", since.date(), since.date())
    starts = period.starts(datetime(2026, 11, 1, tzinfo=BERLIN))
    assert len({start.timestamp() for start in starts}) == 25


def test_steady_spend_is_forecast_to_go_on():
    today = date(2026, 6, 10)
    daily = {today - timedelta(back): 24 * USD for back in range(1, 30)} | {today: 5 * USD}
    forecast = project_month(daily, today)
    assert forecast.spent_nano_usd == (9 * 24 + 5) * USD
    assert forecast.projected_nano_usd == 30 * 24 * USD


def test_a_forecast_on_a_monday_is_not_misled_by_the_weekend():
    monday = date(2026, 6, 8)
    past = (monday - timedelta(back) for back in range(1, 32))
    forecast = project_month({day: 24 * USD for day in past if day.weekday() < 5}, monday)
    assert forecast.projected_nano_usd == 22 * 24 * USD


def test_a_first_day_gives_a_rough_forecast():
    forecast = project_month({date(2026, 6, 21): USD}, date(2026, 6, 21))
    assert (forecast.projected_nano_usd, forecast.is_rough) == (10 * USD, True)
