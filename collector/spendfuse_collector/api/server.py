"""Serves a collector: its routes on a socket, and its background jobs."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import uvicorn

from spendfuse.errors import ConfigurationError
from spendfuse_collector.alerts import jobs as alert_jobs
from spendfuse_collector.api import slack_socket
from spendfuse_collector.api.app import create_app
from spendfuse_collector.budgets import jobs as budget_jobs
from spendfuse_collector.control import jobs as control_jobs
from spendfuse_collector.ingest import retention
from spendfuse_collector.service import Collector
from spendfuse_collector.store.database import Unavailable

logger = logging.getLogger(__name__)

Job = Callable[[Collector], Awaitable[None]]

_JOBS: tuple[Job, ...] = (
    control_jobs.run,
    budget_jobs.run,
    alert_jobs.run,
    slack_socket.run,
    retention.run,
)
_GRACE_SECONDS = 10


def bind(host: str, port: int) -> socket.socket:
    """A listening socket; port 0 picks a free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigurationError(
            f"can't listen on {host}, port {port}: {error.strerror}; try another --host or --port"
        ) from None
    # Connections inherit it. Without it a small answer can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.asynccontextmanager
async def serving(collector: Collector, listener: socket.socket) -> AsyncIterator[str]:
    """Serve until the block ends, then finish the requests in hand. Gives the URL.

    The collector's database must be open. Signals and logging are the caller's business.
    """
    await control_jobs.start(collector)
    config = uvicorn.Config(
        create_app(collector),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        # Longer than load balancers keep an idle connection, so that they close it first.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = _Server(config)
    url = url_of(listener)
    jobs = [asyncio.create_task(_keep_running(job, collector)) for job in _JOBS]
    requests = asyncio.create_task(server.serve([listener]))
    try:
        while not server.started and not requests.done():
            await asyncio.sleep(0.001)
        yield url
    finally:
        collector.begin_stopping()
        server.should_exit = True
        await asyncio.wait([requests])
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)
        requests.result()


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def _keep_running(job: Job, collector: Collector) -> None:
    while True:
        try:
            return await job(collector)
        except Unavailable as error:
            logger.warning("%s", error)
        except Exception:
            logger.exception("%s failed and will be restarted", job.__module__)
        await asyncio.sleep(1)
