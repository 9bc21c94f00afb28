"""What every page shares: its visitor, its templates, its headers and its errors."""

import re
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Annotated, Any
from urllib.parse import quote, urlencode
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Depends, Form, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException

from spendfuse.rules.model import RuleSet, format_key
from spendfuse_collector.control.kills import describe, list_kills
from spendfuse_collector.service import Collector
from spendfuse_collector.store.database import Database, Unavailable
from spendfuse_collector.web import figures
from spendfuse_collector.web.access import Visitor, identify, is_from_another_site
from spendfuse_collector.web.assets import asset_url

ORIGIN = "dashboard"

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_ERROR_TITLES = {
    400: "That can't be shown",
    403: "Not allowed",
    404: "Not found",
    503: "The database isn't answering",
}


@dataclass(frozen=True)
class Page:
    request: Request
    collector: Collector
    visitor: Visitor
    now: datetime  # in the time zone of the rules

    @property
    def db(self) -> Database:
        return self.collector.db

    @property
    def rules(self) -> RuleSet:
        return self.collector.rules

    @property
    def is_admin(self) -> bool:
        return self.visitor.role == "admin"

    @property
    def address(self) -> str:
        return _address(self.request)

    def kept(self, changes: Mapping[str, object]) -> dict[str, object]:
        """The parameters that a link to this same page carries over. None leaves one out."""
        return {**self.request.query_params, "page": None, "done": None, **changes}

    def changed(self, changes: Mapping[str, object]) -> str:
        return url(quote(self.request.scope["path"]), self.kept(changes))

    async def show(self, template: str, status: int = 200, **context: object) -> Response:
        kills = await self.db.read(list_kills, self.rules)
        return render(template, status, page=self, kills=kills, **context)


def url(path: str, parameters: Mapping[str, object] | None = None, /, **more: object) -> str:
    given = {**(parameters or {}), **more}
    query = urlencode({name: value for name, value in given.items() if value is not None})
    return f"{path}?{query}" if query else path


def local_address(address: str) -> str:
    """The address, or the overview's if it would lead to another site."""
    # Browsers read `//host` and `/\host` as another site, and drop control characters first.
    return address if re.fullmatch(r"/(?![/\\])[!-~]*", address) else "/"


def run_url(run_id: str) -> str:
    return f"/runs/{quote(run_id, safe='')}"


def redirect(address: str) -> Response:
    return RedirectResponse(address, 303)


def render(template: str, status: int = 200, **context: object) -> Response:
    return HTMLResponse(_templates().get_template(template).render(context), status)


def login_form(destination: str, problem: str = "") -> Response:
    response = render("login.html", 401, destination=destination, problem=problem)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def collector_of(request: Request) -> Collector:
    collector: Collector = request.app.state.collector
    return collector


async def _page(request: Request) -> Page:
    collector = collector_of(request)
    visitor = identify(request, collector.tokens)
    if visitor is None:
        raise HTTPException(401)
    if visitor.role == "app":
        raise HTTPException(403, "The dashboard needs the read or admin token, not the app token.")
    return Page(request, collector, visitor, datetime.now(ZoneInfo(collector.rules.timezone)))


ReadPage = Annotated[Page, Depends(_page)]


async def _admin_page(page: ReadPage) -> Page:
    if not page.is_admin:
        raise HTTPException(403, "The read token changes nothing. Sign in with the admin token.")
    return page


AdminPage = Annotated[Page, Depends(_admin_page)]


async def _admin_form(page: AdminPage, form_key: Annotated[str, Form()] = "") -> Page:
    if not page.visitor.sent_own_form(form_key):
        raise HTTPException(403, "This form is out of date, so nothing was changed. Open it again.")
    return page


AdminForm = Annotated[Page, Depends(_admin_form)]


class _PageRoute(APIRoute):
    """Refuses forms from other sites, and answers every error with a page."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_page(request: Request) -> Response:
            try:
                public_url = collector_of(request).rules.public_url
                if request.method == "POST" and is_from_another_site(request, public_url):
                    raise HTTPException(403, "This form came from another site.")
                response = await handle(request)
            except HTTPException as error:
                response = _error_page(request, error.status_code, error.detail)
            except RequestValidationError as error:
                problems = (f"{found['loc'][-1]}: {found['msg']}." for found in error.errors())
                response = _error_page(request, 400, " ".join(problems))
            except Unavailable:
                response = _error_page(request, 503, "Try again in a moment.")
                response.headers["Retry-After"] = "2"
            response.headers.update(_HEADERS)
            return response

        return handle_page


def page_router() -> APIRouter:
    return APIRouter(route_class=_PageRoute)


def _address(request: Request) -> str:
    return url(quote(request.scope["path"]), request.query_params)


def _error_page(request: Request, status: int, message: str) -> Response:
    if status == 401:
        return login_form(_address(request) if request.method == "GET" else "/")
    title = _ERROR_TITLES.get(status, "Something went wrong")
    return render("error.html", status, title=title, message=message)


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("spendfuse_collector.web"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals.update(asset_url=asset_url, url=url, run_url=run_url)
    templates.filters.update(figures.FILTERS, describe_kill=describe, key=format_key)
    return templates
