"""One POST to a receiver. Its URL is a secret, so nothing here lets it into a log or an error."""

from __future__ import annotations

import asyncio
import json
import logging
import re
from collections.abc import Mapping
from contextlib import AsyncExitStack
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple, Self

import httpx2
from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook

from spendfuse.rules.alerting import Receiver, UnsetVariableError, read_url

TIMEOUT_SECONDS = 8
_LONGEST_RETRY_AFTER_SECONDS = 3600
_SHORT_LENGTH = re.compile(r"[0-9]{1,3}")
_SLACK_ERROR_CODE = re.compile(r"[a-z_]{1,50}")

# The HTTP client logs each URL at INFO, and the reply's headers at DEBUG.
_posting: ContextVar[bool] = ContextVar("posting", default=False)
for _name in ("httpx2", "httpcore2.connection", "httpcore2.http11", "httpcore2.proxy"):
    logging.getLogger(_name).addFilter(lambda record: not _posting.get())


class Failure(NamedTuple):
    error: str  # safe to log and to show
    final: bool
    retry_after_seconds: float = 0


class Sender:
    """`async with Sender() as sender`. Its methods return None for success, and never raise."""

    def __init__(self) -> None:
        self._opened = AsyncExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._opened.aclose()

    @cached_property
    def _client(self) -> httpx2.AsyncClient:
        # Made late, as loading certificates is slow. A proxy can't reach this machine's loopback.
        direct = dict.fromkeys(("all://127.0.0.1", "all://localhost", "all://[::1]"))
        client = httpx2.AsyncClient(timeout=None, mounts=direct)
        self._opened.push_async_callback(client.aclose)
        return client

    async def send(
        self, receiver: Receiver, message_id: str, body: Mapping[str, Any]
    ) -> Failure | None:
        content = json.dumps(body).encode()
        try:
            if receiver.slack:
                return await self.post(receiver.slack.webhook_url.reveal(), content)
            assert receiver.webhook is not None
            now = datetime.now(UTC)
            headers = {"webhook-id": message_id, "webhook-timestamp": str(int(now.timestamp()))}
            if receiver.webhook.secret:
                try:
                    signer = Webhook(receiver.webhook.secret.reveal())
                except (ValueError, EmptyWebhookSecretError):
                    return Failure(
                        "its secret is not base64, as Standard Webhooks asks", final=True
                    )
                headers["webhook-signature"] = signer.sign(message_id, now, content.decode())
            return await self.post(receiver.webhook.url.reveal(), content, headers)
        except UnsetVariableError as unset:
            return Failure(str(unset), final=True)

    async def post(
        self, url: str, content: bytes, headers: Mapping[str, str] | None = None
    ) -> Failure | None:
        headers = {"content-type": "application/json", "user-agent": "spendfuse", **(headers or {})}
        token = _posting.set(True)
        try:
            async with (
                asyncio.timeout(TIMEOUT_SECONDS),
                self._client.stream(
                    "POST", read_url(url), content=content, headers=headers
                ) as response,
            ):
                # A short body is read whole, which keeps the connection; a long one is left.
                is_short = _SHORT_LENGTH.fullmatch(response.headers.get("content-length", ""))
                if response.is_success:
                    if is_short:
                        await response.aread()
                    return None
                return _refusal(response, await anext(response.aiter_raw(), b""), url)
        except TimeoutError:
            return Failure(f"no answer within {TIMEOUT_SECONDS} s", final=False)
        except (ValueError, httpx2.InvalidURL):
            return Failure("its URL is not a valid https:// or http:// URL", final=True)
        except httpx2.HTTPError as error:
            # The kind of fault alone: its text may quote the URL.
            return Failure(f"network fault ({type(error).__name__})", final=False)
        finally:
            _posting.reset(token)


def _refusal(response: httpx2.Response, body_start: bytes, url: str) -> Failure:
    status = response.status_code
    error = f"HTTP {status}"
    # Slack names the cause in a word, such as no_service. Any other body may echo the URL.
    code = body_start.decode(errors="replace").strip()
    if _SLACK_ERROR_CODE.fullmatch(code) and code not in url:
        error += f" ({code})"
    if response.is_redirect:
        error += ": redirects are not followed, so give the final URL"
    retry_after = response.headers.get("retry-after", "")
    seconds = int(retry_after) if re.fullmatch(r"[0-9]{1,9}", retry_after) else 0
    passing = status in (408, 429) or status >= 500
    return Failure(error, not passing, min(seconds, _LONGEST_RETRY_AFTER_SECONDS))
