"""The HTTP client with which a program talks to its collector."""

from __future__ import annotations

import logging
import ssl
from urllib.parse import urlsplit

import httpx2

from spendfuse.settings import Settings, local_token

# A host that logs at INFO would otherwise get a line for each request of our threads.
logging.getLogger("httpx2").addFilter(
    lambda record: not (record.threadName or "").startswith("spendfuse-")
)


def connect(settings: Settings) -> httpx2.Client:
    """A client for paths under the collector's URL. Make one for each thread, after any fork."""
    assert settings.url is not None
    url = urlsplit(settings.url)

    def authorize(request: httpx2.Request) -> httpx2.Request:
        # A program may start before the collector beside it has generated its token.
        if token := settings.app_token or local_token(settings.home, "app"):
            request.headers["authorization"] = f"Bearer {token}"
        return request

    return httpx2.Client(
        base_url=settings.url,
        auth=authorize,
        # HTTP_PROXY is for the outside: a proxy can't reach this machine's loopback.
        trust_env=url.scheme == "https" or url.hostname not in ("127.0.0.1", "::1", "localhost"),
        # Loading the system's certificates is slow, and plain HTTP has no use for them.
        verify=url.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )


def explain_refusal(response: httpx2.Response) -> str | None:
    """What the user has to mend, to follow "the collector at URL". None if it may pass."""
    status = response.status_code
    if status in (401, 403):
        if "authorization" not in response.request.headers:
            return "needs a token: set SPENDFUSE_APP_TOKEN to the collector's app token"
        return "refused this program's token: set SPENDFUSE_APP_TOKEN to the collector's app token"
    if response.is_redirect or status in (404, 405):
        return f"answered {status}: set SPENDFUSE_URL to the collector's own address, with no /v1"
    return None
