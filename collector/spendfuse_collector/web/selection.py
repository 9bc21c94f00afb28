"""The stretch of time and the labels that a page is narrowed to, read from its address."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from urllib.parse import parse_qsl

from fastapi import HTTPException, Response
from sqlalchemy import Connection

from spendfuse.rules.model import RuleSet
from spendfuse.rules.problems import unknown
from spendfuse.rules.windows import Window, window_bounds
from spendfuse_collector.reports.spend import label_names, total
from spendfuse_collector.store.tables.ledger import RUN_LABEL_COLUMNS
from spendfuse_collector.store.totals import label_column
from spendfuse_collector.web import figures
from spendfuse_collector.web.pages import Page, ReadPage, local_address, page_router, redirect, url

router = page_router()

RANGES = {"24h": "24 hours", "7d": "7 days", "30d": "30 days", "90d": "90 days", "month": "Month"}
# A label with one of these names can be stacked by, but is no filter.
_OWN_PARAMETERS = ("range", "from", "to", "by", "page")
_DATES = (date(2000, 1, 1), date(2200, 1, 1))
_LONGEST_DAYS: dict[Window, int] = {"hour": 2, "day": 120, "week": 730}


@dataclass(frozen=True)
class Period:
    name: str  # one of RANGES, or "" between two dates
    since: datetime
    until: datetime | None  # None: now
    step: Window
    first_day: date
    last_day: date

    @property
    def bounds(self) -> tuple[float, float | None]:
        return self.since.timestamp(), self.until.timestamp() if self.until else None

    @property
    def title(self) -> str:
        if self.name:
            return "This month" if self.name == "month" else f"Last {RANGES[self.name]}"
        days = dict.fromkeys((self.first_day, self.last_day))
        return " to ".join(f"{figures.day(day)}, {day.year}" for day in days)

    def starts(self, now: datetime) -> list[datetime]:
        """The start of each step, the first of which may lie before `since`."""
        starts, at = [], self.since.timestamp()
        while at < self.until.timestamp() if self.until else at <= now.timestamp():
            start, at = window_bounds(self.step, str(now.tzinfo), at)
            starts.append(datetime.fromtimestamp(start, now.tzinfo))
        return starts


@dataclass(frozen=True)
class Selection:
    period: Period
    filters: dict[str, str]
    labels: list[str]  # those that the page knows
    ranges = RANGES

    @property
    def filterable(self) -> list[str]:
        return [label for label in self.labels if label not in _OWN_PARAMETERS]

    @property
    def fits_runs(self) -> bool:
        return all(map(_is_of_runs, self.filters))

    @property
    def parameters(self) -> dict[str, object]:
        """What gives the same selection on another page."""
        period = self.period
        dates = {"from": period.first_day, "to": period.last_day}
        return {**({"range": period.name} if period.name else dates), **self.filters}


@router.get("/filter")
async def add_filter(_: ReadPage, address: str, label: str, value: str = "") -> Response:
    """A form can't choose the name of its field, so this turns its two into `label=value`."""
    path, _mark, query = local_address(address).partition("?")
    parameters = dict(parse_qsl(query, keep_blank_values=True))
    return redirect(url(path, parameters | {label: value.strip()}))


def select(conn: Connection, page: Page, *, of_runs: bool = False) -> Selection:
    query = page.request.query_params
    labels = [name for name in label_names(conn, page.rules) if not of_runs or _is_of_runs(name)]
    filters = {
        name: value
        for name, value in query.items()
        if name in labels and name not in _OWN_PARAMETERS
    }
    return Selection(_period(conn, page.rules, query, page.now), filters, labels)


def _is_of_runs(label: str) -> bool:
    """The others, such as the model, vary within a run."""
    return label_column(label) in RUN_LABEL_COLUMNS


def _period(conn: Connection, rules: RuleSet, query: Mapping[str, str], now: datetime) -> Period:
    today = now.date()
    if "from" in query or "to" in query:
        first, last = sorted(_date(query.get(name), today) for name in ("from", "to"))
        return _days("", first, last, now)
    hour_start = window_bounds("hour", str(now.tzinfo), now.timestamp())[0]
    day_ago = datetime.fromtimestamp(hour_start - 23 * 3600, now.tzinfo)
    # A ledger's first day would be a single bar of the usual thirty.
    name = query.get("range") or (
        "30d" if any(total(conn, rules, None, day_ago.timestamp())) else "24h"
    )
    if name not in RANGES:
        raise HTTPException(400, unknown("range", name, RANGES))
    if name == "24h":
        return Period(name, day_ago, None, "hour", day_ago.date(), today)
    days = today.day if name == "month" else int(name.removesuffix("d"))
    return _days(name, today - timedelta(days - 1), today, now)


def _days(name: str, first: date, last: date, now: datetime) -> Period:
    since, until = (
        datetime.combine(day, time(), now.tzinfo) for day in (first, last + timedelta(1))
    )
    length = (last - first).days + 1
    steps = (step for step, longest in _LONGEST_DAYS.items() if length <= longest)
    step: Window = next(steps, "month")
    return Period(name, since, None if since <= now < until else until, step, first, last)


def _date(text: str | None, today: date) -> date:
    try:
        day = date.fromisoformat(text) if text else today
    except ValueError:
        raise HTTPException(400, "Write a date as year, month and day: 2027-01-31.") from None
    if not _DATES[0] <= day < _DATES[1]:
        raise HTTPException(400, f"A date must lie between {_DATES[0].year} and {_DATES[1].year}.")
    return day
