"""The accounts of the current windows, and raising one's limit."""

from collections.abc import Sequence
from typing import Annotated
from urllib.parse import quote

from fastapi import Form, HTTPException, Query, Response

from spendfuse.rules.matching import matches
from spendfuse.rules.measures import Measure, format_amount, parse_amount
from spendfuse.rules.wording import describe_rule
from spendfuse_collector.budgets.limits import raise_limit
from spendfuse_collector.budgets.listing import BudgetRow, find_budget, list_budgets
from spendfuse_collector.control.kills import LONGEST_REASON, KillStatus
from spendfuse_collector.web.pages import (
    ORIGIN,
    AdminForm,
    AdminPage,
    Page,
    ReadPage,
    page_router,
    redirect,
    url,
)
from spendfuse_collector.web.paging import PageNumber, Paging

router = page_router()

_PAGE_SIZE = 25


@router.get("/budgets")
async def budgets(
    page: ReadPage,
    q: Annotated[str, Query(max_length=1000)] = "",
    number: PageNumber = 1,
) -> Response:
    paging, rules = Paging(number, _PAGE_SIZE), page.rules
    rows = await page.db.read(
        list_budgets, rules, search=q.strip(), limit=paging.limit, offset=paging.offset
    )
    return await page.show(
        "budgets.html",
        search=q.strip(),
        accounts=paging.listing(rows),
        sentences={rule.name: describe_rule(rule, rules) for rule in rules.rules},
        raise_url=_raise_url,
        kill_on=_kill_on,
    )


@router.get("/raise/{rule}/{measure}")
async def ask_to_raise(page: AdminPage, rule: str, measure: Measure) -> Response:
    account = await _account(page, rule, measure)
    doubled = format_amount(measure, 2 * account.limit) if account.limit else ""
    return await _confirmation(page, account, doubled, "", "")


@router.post("/raise/{rule}/{measure}")
async def do_raise(
    page: AdminForm,
    rule: str,
    measure: Measure,
    limit: Annotated[str, Form()] = "",
    reason: Annotated[str, Form(max_length=LONGEST_REASON)] = "",
) -> Response:
    account = await _account(page, rule, measure)
    try:
        amounts = {measure: parse_amount(measure, limit)}
        await page.db.write(
            raise_limit, page.rules, rule, dict(account.key), amounts, reason=reason, origin=ORIGIN
        )
    except ValueError as error:
        return await _confirmation(page, account, limit, reason, str(error))
    search = account.key[-1][1] if account.key else ""
    return redirect(url("/budgets", q=search or rule, done="raise"))


def _kill_on(account: BudgetRow, kills: Sequence[KillStatus]) -> KillStatus | None:
    """A kill in force that names this account's labels, and so stops all its calls."""
    labels = dict(account.key)
    naming = (kill for kill in kills if kill.match and kill.match.keys() <= labels.keys())
    return next((kill for kill in naming if matches(kill.match, labels)), None)


def _raise_url(account: BudgetRow) -> str:
    return url(f"/raise/{quote(account.rule, safe='')}/{account.measure}", dict(account.key))


async def _account(page: Page, rule: str, measure: Measure) -> BudgetRow:
    labels = dict(page.request.query_params)
    account = await page.db.read(find_budget, page.rules, rule, labels, measure)
    if account is None:
        raise HTTPException(404, "No such account is open. Its window may have ended.")
    return account


async def _confirmation(
    page: Page, account: BudgetRow, limit: str, reason: str, problem: str
) -> Response:
    status = 400 if problem else 200
    return await page.show(
        "raise.html", status, account=account, limit=limit, reason=reason, problem=problem
    )
