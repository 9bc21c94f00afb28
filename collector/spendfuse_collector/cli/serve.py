"""`spendfuse serve`."""

import asyncio
import gc
import logging
import os
import signal
import sys
from pathlib import Path

import click

from spendfuse.settings import state_folder, token_variable

logger = logging.getLogger(__name__)


@click.command("serve")
@click.option(
    "--rules",
    "rules_path",
    type=click.Path(path_type=Path),
    help="The rules file, which is watched for edits. Without it: the rules in the database.",
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=4380, show_default=True)
def command(rules_path: Path | None, host: str, port: int) -> None:
    """Run the collector, on SPENDFUSE_DATABASE_URL or on SQLite in the state folder."""
    from uvicorn.loops.auto import auto_loop_factory

    with asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
        runner.run(_serve(rules_path, host, port))


async def _serve(rules_path: Path | None, host: str, port: int) -> None:
    from spendfuse.rules.problems import RulesError
    from spendfuse_collector.api.server import bind, serving
    from spendfuse_collector.cli.database import opened_database
    from spendfuse_collector.logs import start_logging
    from spendfuse_collector.service import Collector
    from spendfuse_collector.tokens import Tokens
    from spendfuse_collector.web.login import login_link

    start_logging()
    home = state_folder()
    tokens = Tokens.from_environment(home)
    stop = asyncio.Event()
    try:
        async with opened_database() as db:
            collector = Collector(db, tokens, rules_path.absolute() if rules_path else None)
            async with serving(collector, bind(host, port)) as url:
                _stop_on_signals(stop)
                _tune_interpreter()
                logger.info("serving at %s on %s", url, db.description, extra={"url": url})
                dashboard = collector.rules.public_url or url
                if sys.stdout.isatty() or token_variable("admin") not in os.environ:
                    # The link signs in as admin, so it stays out of a deployment's logs.
                    dashboard = login_link(dashboard, tokens)
                click.echo(f"Collector: {url}\nDashboard: {dashboard}")
                click.echo(f"Programs:  SPENDFUSE_URL={url} opentelemetry-instrument python app.py")
                await stop.wait()
    except RulesError as error:
        click.echo(error, err=True)
        sys.exit(1)
    logger.info("stopped")


def _stop_on_signals(stop: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))


def _tune_interpreter() -> None:
    # A full collection would walk every imported module while leases wait.
    gc.freeze()
    # More than a few batches allocate, so that they are freed before a collection sees them.
    gc.set_threshold(100_000)
    # The event loop waits this long for the GIL whenever a database thread is busy.
    sys.setswitchinterval(0.001)
