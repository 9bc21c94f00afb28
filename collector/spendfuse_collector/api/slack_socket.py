"""Takes button presses over Slack's Socket Mode, which needs no public URL."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from pydantic import ValidationError

from spendfuse.rules.alerting import UnsetVariableError
from spendfuse.rules.model import RuleSet
from spendfuse_collector.api.slack_presses import Press, answer, carry_out
from spendfuse_collector.service import Collector
from spendfuse_collector.store.database import Unavailable

if TYPE_CHECKING:
    from slack_sdk.socket_mode.client import BaseSocketModeClient
    from slack_sdk.socket_mode.request import SocketModeRequest

logger = logging.getLogger(__name__)
# At DEBUG the SDK prints the socket's URL and each press's reply URL, which are secrets.
_sdk_logger = logging.getLogger(f"{__name__}.sdk")
_sdk_logger.setLevel(logging.WARNING)

_CHECK_RULES_SECONDS = 1
_RETRY_SECONDS = 30
_PRESS_SECONDS = 10


class _App(NamedTuple):
    api_url: str
    token: str


async def run(collector: Collector) -> None:
    """Keep one connection for each Slack app that the receivers name."""
    loop = asyncio.get_running_loop()
    stops: dict[_App, threading.Event] = {}
    try:
        while True:
            wanted = _receivers_by_app(collector.rules)
            for app in stops.keys() - wanted:
                stops.pop(app).set()
            for app in wanted.keys() - stops:
                stops[app] = threading.Event()
                arguments = collector, loop, app, stops[app]
                # The SDK's client blocks, and its async ones need aiohttp.
                threading.Thread(target=_listen, args=arguments, daemon=True).start()
            await asyncio.sleep(_CHECK_RULES_SECONDS)
    finally:
        for stop in stops.values():
            stop.set()


def _receivers_by_app(rules: RuleSet) -> dict[_App, list[str]]:
    apps: dict[_App, list[str]] = {}
    for name, receiver in rules.receivers.items():
        if receiver.slack and receiver.slack.app_token:
            # `doctor` and the collector's start name an unset variable.
            with contextlib.suppress(UnsetVariableError, ValueError):
                # The API is beside the webhook: slack.com for hooks.slack.com, and so for GovSlack.
                webhook = urlsplit(receiver.slack.webhook_url.reveal())
                host = webhook.netloc.rpartition("@")[2].removeprefix("hooks.")
                app = _App(f"{webhook.scheme}://{host}/api/", receiver.slack.app_token.reveal())
                apps.setdefault(app, []).append(name)
    return apps


def _listen(
    collector: Collector, loop: asyncio.AbstractEventLoop, app: _App, stop: threading.Event
) -> None:
    from slack_sdk.errors import SlackApiError
    from slack_sdk.socket_mode.builtin import SocketModeClient
    from slack_sdk.socket_mode.response import SocketModeResponse
    from slack_sdk.web import WebClient

    def on_request(client: BaseSocketModeClient, request: SocketModeRequest) -> None:
        done = asyncio.run_coroutine_threadsafe(_take(collector, app, request.payload), loop)
        # Acknowledged only once it is committed, so that Slack shows the user a failure.
        with contextlib.suppress(Unavailable, CancelledError, TimeoutError):
            taken = done.result(_PRESS_SECONDS)
            client.send_socket_mode_response(SocketModeResponse(request.envelope_id))
            if taken:
                asyncio.run_coroutine_threadsafe(answer(*taken), loop).result(_PRESS_SECONDS)

    web = WebClient(base_url=app.api_url, logger=_sdk_logger)
    client = SocketModeClient(app.token, logger=_sdk_logger, web_client=web, concurrency=4)
    client.socket_mode_request_listeners.append(on_request)
    try:
        while not stop.is_set():
            try:
                client.connect()
            except Exception as error:
                cause = type(error).__name__
                if isinstance(error, SlackApiError):
                    cause = error.response.get("error", cause)
                logger.error("Slack's buttons won't work until Socket Mode connects: %s", cause)
                stop.wait(_RETRY_SECONDS)
            else:
                # From here on the client reconnects by itself.
                stop.wait()
    finally:
        client.close()


async def _take(
    collector: Collector, app: _App, payload: object
) -> tuple[Press, dict[str, object]] | None:
    try:
        press = Press.model_validate(payload)
    except ValidationError:
        return None
    rules = collector.rules
    receivers = _receivers_by_app(rules).get(app, [])
    return press, await collector.db.write(carry_out, rules, press, receivers)
