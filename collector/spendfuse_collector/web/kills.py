"""The kill switch: confirming a kill, and lifting one."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Form, HTTPException, Response

from spendfuse.rules.labels import OBSERVED_LABELS
from spendfuse.rules.measures import parse_duration_seconds
from spendfuse.wire.kills import RUN
from spendfuse_collector.control.kills import (
    LONGEST_REASON,
    Match,
    exactly,
    kill,
    list_kills,
    resume,
)
from spendfuse_collector.web.pages import (
    ORIGIN,
    AdminForm,
    AdminPage,
    Page,
    page_router,
    redirect,
    url,
)

router = page_router()

_NOT_IN_FORCE = "That kill is no longer in force."


@dataclass(frozen=True)
class KillForm:
    label: Annotated[str, Form()] = ""
    value: Annotated[str, Form()] = ""
    duration: Annotated[str, Form()] = ""
    reason: Annotated[str, Form()] = ""


@router.get("/kill")
@router.get("/kill/everything")
async def ask_to_kill(page: AdminPage) -> Response:
    return await _confirmation(page, KillForm())


@router.post("/kill")
@router.post("/kill/everything")
async def do_kill(page: AdminForm, form: Annotated[KillForm, Depends()]) -> Response:
    try:
        await page.db.write(
            kill,
            page.rules,
            _match(page, form),
            reason=form.reason,
            origin=ORIGIN,
            for_seconds=parse_duration_seconds(form.duration) if form.duration else None,
        )
    except ValueError as error:
        return await _confirmation(page, form, str(error))
    return redirect(url("/alerts", done="kill"))


@router.get("/resume/{kill_id}")
async def ask_to_resume(page: AdminPage, kill_id: str) -> Response:
    for found in await page.db.read(list_kills, page.rules):
        if found.id == kill_id:
            return await page.show("resume.html", kill=found)
    raise HTTPException(404, _NOT_IN_FORCE)


@router.post("/resume/{kill_id}")
async def do_resume(
    page: AdminForm, kill_id: str, reason: Annotated[str, Form(max_length=LONGEST_REASON)] = ""
) -> Response:
    if not await page.db.write(resume, page.rules, kill_id, reason=reason, origin=ORIGIN):
        raise HTTPException(404, _NOT_IN_FORCE)
    return redirect(url("/alerts", done="resume"))


def _is_for_everything(page: Page) -> bool:
    return page.request.url.path.endswith("/everything")


def _match(page: Page, form: KillForm) -> Match:
    if _is_for_everything(page):
        return {}
    # Values from the ledger travel in the address: a form's fields would change their line ends.
    if page.request.query_params:
        return exactly(page.request.query_params)
    if not form.value.strip():
        raise ValueError(f"say which {form.label or 'calls'} to stop")
    return {form.label: (form.value.strip(),)}


async def _confirmation(page: Page, form: KillForm, problem: str = "") -> Response:
    return await page.show(
        "kill.html",
        400 if problem else 200,
        everything=_is_for_everything(page),
        target=tuple(page.request.query_params.items()),
        labels=(*page.rules.label_keys(), *OBSERVED_LABELS, RUN),
        form=form,
        problem=problem,
    )
