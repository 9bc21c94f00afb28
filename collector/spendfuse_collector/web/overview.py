"""The overview: spend over time, the month's forecast, and who spends most."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from fastapi import HTTPException, Response
from sqlalchemy import Connection

from spendfuse.rules.problems import unknown
from spendfuse_collector.budgets.leasing import ledger_gaps
from spendfuse_collector.reports.spend import SpendRow, Totals, spend, total
from spendfuse_collector.web import figures
from spendfuse_collector.web.charts import MOST_SERIES, Chart, bar_chart
from spendfuse_collector.web.forecast import forecast_month, monthly_limit_nano_usd
from spendfuse_collector.web.pages import Page, ReadPage, page_router
from spendfuse_collector.web.selection import Selection, select

router = page_router()

_PEOPLE = ("tenant", "user", "session")


@router.get("/")
async def overview(page: ReadPage, by: str = "") -> Response:
    context = await page.db.read(_read, page, by)
    if context is None:
        address = page.rules.public_url or str(page.request.base_url).rstrip("/")
        return await page.show("welcome.html", address=address)
    return await page.show("overview.html", **context)


def _read(conn: Connection, page: Page, by: str) -> dict[str, Any] | None:
    """None while the ledger is empty."""
    rules, selection = page.rules, select(conn, page)
    period, where = selection.period, selection.filters
    ranked = _ranked_labels(where)
    by = by or ("model" if "model" in ranked else "session")
    if by not in selection.labels:
        raise HTTPException(400, unknown("label", by, selection.labels))
    steps = spend(conn, rules, [period.step], *period.bounds, where=where)
    if not steps and not any(total(conn, rules)):
        return None

    @cache
    def dearest(label: str) -> list[SpendRow]:
        return spend(conn, rules, [label], *period.bounds, where=where, limit=MOST_SERIES)

    return {
        "selection": selection,
        "by": by,
        "totals": figures.add_up(row.totals for row in steps),
        "earlier": _earlier_totals(conn, page, selection),
        "chart": _chart(conn, page, selection, by, dearest(by), steps),
        "rankings": {label: dearest(label) for label in ranked},
        "forecast": forecast_month(conn, rules, where, page.now),
        "monthly_limit": None if where else monthly_limit_nano_usd(conn, rules),
        "gaps": ledger_gaps(conn, period.since.timestamp()),
    }


def _ranked_labels(filters: Mapping[str, str]) -> tuple[str, ...]:
    # No rollup has a user's models or stages: ranking them would read every call in the range.
    if "user" in filters or "session" in filters:
        return _PEOPLE
    return ("user" if filters.keys() == {"tenant"} else "tenant", "model", "stage")


def _earlier_totals(conn: Connection, page: Page, selection: Selection) -> Totals:
    """The period before, up to the same time of day, so that half a day isn't set against one."""
    period = selection.period
    days = 1 if period.name == "24h" else (period.last_day - period.first_day).days + 1
    since, until = (
        (at - timedelta(days)).timestamp() for at in (period.since, period.until or page.now)
    )
    return total(conn, page.rules, since, until, where=selection.filters)


def _chart(
    conn: Connection,
    page: Page,
    selection: Selection,
    by: str,
    dearest: Sequence[SpendRow],
    steps: Sequence[SpendRow],
) -> Chart:
    period = selection.period
    starts = period.starts(page.now)
    values = [row.labels[by] for row in dearest]
    where = {**selection.filters, by: values}
    rows = spend(conn, page.rules, [by, period.step], *period.bounds, where=where)
    cells = {(row.labels[by], row.start): row.totals.nano_usd for row in rows}
    rest = {row.start: row.totals.nano_usd for row in steps}
    for (_, start), amount in cells.items():
        rest[start] -= amount
    keys = [int(start.timestamp()) for start in starts]
    amounts: dict[str | None, list[int]] = {
        value: [cells.get((value, key), 0) for key in keys] for value in values
    }
    if any(rest.values()):
        amounts[None] = [rest.get(key, 0) for key in keys]
    return bar_chart("usd", [_name_step(period.step, start) for start in starts], amounts)


def _name_step(step: str, start: datetime) -> tuple[str, str]:
    day = figures.day(start)
    return {
        "hour": (f"{start:%H:%M}" if start.hour else day, f"{day}, {start:%H:%M}"),
        "day": (day, f"{start:%a}, {day}"),
        "week": (day, f"Week of {day}, {start.year}"),
        "month": (f"{start:%b %Y}", f"{start:%B %Y}"),
    }[step]
