"""Who is asking for a page, and whether a form really came from one of ours.

A cookie or a link is signed with the token that it stands for, and holds no secret of the
collector's. So every replica can check it, and it ends when that token is rotated out.
"""

import hashlib
import hmac
import secrets
import time
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from fastapi import Request
from itsdangerous import BadData, URLSafeTimedSerializer

from spendfuse.settings import Role
from spendfuse_collector.tokens import Tokens

COOKIE = "spendfuse_login"
Purpose = Literal["cookie", "link"]
LIFETIME_SECONDS: dict[Purpose, int] = {"cookie": 7 * 86_400, "link": 600}

# Replicas' clocks differ, and a signature from the future would count as expired.
_CLOCK_SKEW_SECONDS = 60


@dataclass(frozen=True)
class Visitor:
    role: Role
    # Each form sends it back. None with a bearer token, which no other site can make us send.
    form_key: str | None

    def sent_own_form(self, form_key: str) -> bool:
        return self.form_key is None or hmac.compare_digest(
            self.form_key.encode(), form_key.encode(errors="replace")
        )


def sign(token: str, purpose: Purpose) -> str:
    return _serializer(token, purpose).dumps(secrets.token_urlsafe(16))


def verify(tokens: Tokens, signed: str, purpose: Purpose) -> tuple[str, str] | None:
    """The token that signed a cookie or link which is still good, and the random text in it."""
    for token in (*tokens.admin, *tokens.read):
        try:
            text, signed_at = _serializer(token, purpose).loads(signed, return_timestamp=True)
        except BadData:
            continue
        if -_CLOCK_SKEW_SECONDS <= time.time() - signed_at.timestamp() <= LIFETIME_SECONDS[purpose]:
            return token, text
    return None


def identify(request: Request, tokens: Tokens) -> Visitor | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    # A proxy in front may use the same header for a login of its own, so the cookie still counts.
    if scheme.lower() == "bearer" and (role := tokens.role_of(token.strip())):
        return Visitor(role, None)
    found = verify(tokens, request.cookies.get(COOKIE, ""), "cookie")
    if found and (role := tokens.role_of(found[0])):
        return Visitor(role, found[1])
    return None


def is_from_another_site(request: Request, public_url: str | None) -> bool:
    """By what the browser says. It sends `Sec-Fetch-Site` only over TLS and to loopback."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    ours = (request.headers.get("host"), public_url and urlsplit(public_url).netloc)
    return origin is not None and (origin.partition("://")[2] or origin) not in ours


def is_over_tls(request: Request) -> bool:
    """These headers need no trust: a false one only makes the sender's own cookie stricter."""
    schemes = (
        request.url.scheme,
        request.headers.get("x-forwarded-proto", ""),
        request.headers.get("origin", ""),
    )
    return any(scheme.lower().startswith("https") for scheme in schemes)


def _serializer(token: str, purpose: Purpose) -> URLSafeTimedSerializer:
    return URLSafeTimedSerializer(
        token,
        salt=f"spendfuse.{purpose}",
        signer_kwargs={"key_derivation": "hmac", "digest_method": hashlib.sha256},
    )
