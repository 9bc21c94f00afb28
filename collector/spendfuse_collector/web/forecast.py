"""Where this month's spend is heading."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, datetime, timedelta

from sqlalchemy import Connection

from spendfuse.rules.model import RuleSet
from spendfuse.rules.windows import window_bounds
from spendfuse_collector.alerts.trends import DAY_HOURS, HISTORY_HOURS, project
from spendfuse_collector.budgets.listing import find_budget
from spendfuse_collector.reports.spend import spend

_HISTORY_DAYS = HISTORY_HOURS // DAY_HOURS
# A month's days so far, which are also enough history.
_DAYS_READ = 31


@dataclass(frozen=True)
class Forecast:
    spent_nano_usd: int
    projected_nano_usd: int
    is_rough: bool  # there is no whole day to go by


def forecast_month(
    conn: Connection, rules: RuleSet, filters: Mapping[str, str], now: datetime
) -> Forecast:
    since = window_bounds("day", rules.timezone, now.timestamp() - _DAYS_READ * 86_400)[0]
    # By day, because only daily rollups have every label.
    rows = spend(conn, rules, ["day"], since, where=filters)
    daily = {
        datetime.fromtimestamp(row.start or 0, now.tzinfo).date(): row.totals.nano_usd
        for row in rows
    }
    return project_month(daily, now.date())


def project_month(daily_nano_usd: Mapping[date, int], today: date) -> Forecast:
    first = today.replace(day=1)
    days_left = ((first + timedelta(31)).replace(day=1) - today).days - 1
    spent = sum(amount for day, amount in daily_nano_usd.items() if first <= day <= today)
    spent_today = daily_nano_usd.get(today, 0)
    # The first day of use is only part of one.
    known_days = min((today - min(daily_nano_usd, default=today)).days - 1, _HISTORY_DAYS)
    if known_days < 1:
        return Forecast(spent, spent + max(daily_nano_usd.values(), default=0) * days_left, True)
    past = (daily_nano_usd.get(today - timedelta(back), 0) for back in range(known_days, 0, -1))
    hourly = [amount // DAY_HOURS for amount in past for _ in range(DAY_HOURS)]
    expected = project(hourly, (days_left + 1) * DAY_HOURS)
    return Forecast(spent, spent + expected - min(spent_today, project(hourly, DAY_HOURS)), False)


def monthly_limit_nano_usd(conn: Connection, rules: RuleSet) -> int | None:
    """The lowest limit on all of a month's spend, if a rule sets one."""
    limits = []
    for rule in rules.rules:
        if rule.window == "month" and "usd" in rule.limit and not (rule.per or rule.match):
            account = find_budget(conn, rules, rule.name, {}, "usd")
            limits.append(account.limit if account else rule.limit["usd"])
    return min(limits, default=None)
