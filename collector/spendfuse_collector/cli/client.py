"""Calls a route of the collector: at SPENDFUSE_URL, or in this process on the local database."""

from __future__ import annotations

import asyncio
import getpass
import secrets
from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import quote

import click
import httpx2

from spendfuse.link.connection import connect
from spendfuse.settings import Settings, collector_url, local_token, state_folder, token_variable
from spendfuse_collector.cli.output import safe_text

_CONNECT_SECONDS = 5


def call(
    method: str,
    path: str,
    *,
    params: Any = None,
    json: Any = None,
    headers: Mapping[str, str] | None = None,
    database: str | None = None,
    timeout_seconds: float | None = 600,
) -> Any:
    """The route's JSON, or None if it sent nothing. Any failure is a `ClickException`.

    Parameters that are None are left out. `database` is the URL of one to use in this process.
    """
    if isinstance(params, Mapping):
        params = {name: value for name, value in params.items() if value is not None}
    headers = {"spendfuse-origin": quote(_origin()), **(headers or {})}
    request = {"method": method, "url": path, "params": params, "json": json, "headers": headers}
    request["timeout"] = httpx2.Timeout(timeout_seconds, connect=_CONNECT_SECONDS)
    url = None if database else collector_url()
    response = _remote(url, request) if url else asyncio.run(_local(database, request))
    if not response.is_success:
        raise click.ClickException(_explain(response))
    try:
        return response.json() if response.content else None
    except ValueError:
        raise click.ClickException(f"{url} did not answer as a Spendfuse collector does") from None


def _origin() -> str:
    try:
        return f"cli ({getpass.getuser()})"
    except (KeyError, OSError):  # a container's user may have no name
        return "cli"


def _remote(url: str, request: dict[str, Any]) -> httpx2.Response:
    home = state_folder()
    roles: list[Literal["read", "admin"]] = ["admin"]
    if request["method"] == "GET" or request["url"] == "/v1/backtest":
        roles.insert(0, "read")
    # A token in the state folder may be another collector's, so each one at hand is tried.
    tokens = [token for role in roles if (token := local_token(home, role))]
    variables = " or ".join(map(token_variable, roles))
    if not tokens:
        raise click.ClickException(f"the collector at {url} needs a token: set {variables}")
    for token in tokens:
        settings = Settings(home, url=url, app_token=token)
        try:
            with connect(settings) as client:
                response = client.request(**request)
        except httpx2.HTTPError as error:
            raise click.ClickException(
                f"can't reach the collector at {url} ({error}); start it, or unset SPENDFUSE_URL "
                "to use the local database"
            ) from None
        if response.status_code not in (401, 403):
            return response
    raise click.ClickException(
        f"the collector at {url} refused the token ({_explain(response)}): check {variables}"
    )


async def _local(database: str | None, request: dict[str, Any]) -> httpx2.Response:
    from spendfuse_collector.api.app import create_app
    from spendfuse_collector.cli.database import opened_database
    from spendfuse_collector.control.live_rules import stored_rules
    from spendfuse_collector.service import Collector
    from spendfuse_collector.tokens import Tokens

    # Whoever can open the database needs no token of the collector's.
    token = secrets.token_urlsafe()
    async with opened_database(database) as db:
        collector = Collector(db, Tokens((), (), (token,)), rules=await db.read(stored_rules))
        async with httpx2.AsyncClient(
            transport=httpx2.ASGITransport(create_app(collector)),
            base_url="http://spendfuse",
            headers={"authorization": f"Bearer {token}"},
        ) as client:
            return await client.request(**request)


def _explain(response: httpx2.Response) -> str:
    try:
        detail = response.json()["detail"]
        if not isinstance(detail, str):
            detail = "; ".join(f"{mistake['loc'][-1]}: {mistake['msg']}" for mistake in detail)
    except (ValueError, LookupError, TypeError):
        detail = f"{response.request.url.path} answered {response.status_code}"
    return safe_text(detail)
