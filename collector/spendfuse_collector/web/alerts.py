"""The kills in force, past alerts, and the log of who did what."""

from typing import Annotated, Any

from fastapi import Query, Response
from sqlalchemy import Connection

from spendfuse.rules.model import RuleSet
from spendfuse_collector.alerts.history import list_alerts
from spendfuse_collector.alerts.silences import list_silences
from spendfuse_collector.store.actions import list_actions
from spendfuse_collector.web.pages import ReadPage, page_router
from spendfuse_collector.web.paging import LAST_PAGE, PageNumber, Paging

router = page_router()

_PAGE_SIZE = 20


@router.get("/alerts")
async def alerts(
    page: ReadPage,
    number: PageNumber = 1,
    log_page: Annotated[int, Query(ge=1, le=LAST_PAGE)] = 1,
    kills_page: Annotated[int, Query(ge=1, le=LAST_PAGE)] = 1,
) -> Response:
    pagings = Paging(number, _PAGE_SIZE), Paging(log_page, _PAGE_SIZE)
    context = await page.db.read(_read, page.rules, *pagings)
    return await page.show("alerts.html", kills_paging=Paging(kills_page, _PAGE_SIZE), **context)


def _read(conn: Connection, rules: RuleSet, of_alerts: Paging, of_log: Paging) -> dict[str, Any]:
    return {
        "alerts": of_alerts.listing(list_alerts(conn, rules, of_alerts.limit, of_alerts.offset)),
        "log": of_log.listing(list_actions(conn, of_log.limit, of_log.offset)),
        "silences": list_silences(conn),
    }
