"""Signing in, by a token or by the link that `serve` prints, and signing out."""

from typing import Annotated

from fastapi import Form, Request, Response

from spendfuse_collector.tokens import Tokens
from spendfuse_collector.web.access import COOKIE, LIFETIME_SECONDS, is_over_tls, sign, verify
from spendfuse_collector.web.pages import (
    collector_of,
    local_address,
    login_form,
    page_router,
    redirect,
    url,
)

router = page_router()


def login_link(base_url: str, tokens: Tokens) -> str:
    """Signs in as admin for the next ten minutes, and holds no token."""
    return url(f"{base_url}/login", link=sign(tokens.admin[0], "link"))


@router.get("/login")
async def follow_link(request: Request, link: str = "") -> Response:
    if found := verify(collector_of(request).tokens, link, "link"):
        return _signed_in(request, found[0], "/")
    return redirect("/") if not link else login_form("/", "That link has expired. Use a token.")


@router.post("/login")
async def log_in(
    request: Request, token: Annotated[str, Form()] = "", destination: Annotated[str, Form()] = "/"
) -> Response:
    token = token.strip()
    role = collector_of(request).tokens.role_of(token)
    destination = local_address(destination)
    if role is None:
        return login_form(destination, "That is not this collector's read or admin token.")
    if role == "app":
        return login_form(destination, "That is the app token. Use the read or admin token.")
    return _signed_in(request, token, destination)


@router.post("/logout")
async def log_out() -> Response:
    response = redirect("/")
    response.delete_cookie(COOKIE)
    return response


def _signed_in(request: Request, token: str, destination: str) -> Response:
    response = redirect(destination)
    # Lax, so that a link in an alert opens signed in. No GET changes anything.
    response.set_cookie(
        COOKIE,
        sign(token, "cookie"),
        max_age=LIFETIME_SECONDS["cookie"],
        secure=is_over_tls(request),
        httponly=True,
        samesite="lax",
    )
    return response
