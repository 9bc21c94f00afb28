"""`spendfuse run`."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import click

from spendfuse.settings import Settings, state_folder
from spendfuse_collector.cli import child

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 60.0


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--rules",
    "rules_path",
    type=click.Path(path_type=Path),
    envvar="SPENDFUSE_RULES",
    help="The rules file, which is watched for edits. Without it, calls are only counted.",
)
@click.argument("arguments", metavar="[--] COMMAND...", nargs=-1, required=True)
def command(rules_path: Path | None, arguments: Sequence[str]) -> None:
    """Run a command under a collector of its own, print what it spent, and exit as it did.

    \b
      spendfuse run --rules budget.yaml -- python app.py
    """
    from spendfuse.rules.problems import RulesError

    logging.basicConfig(format="spendfuse: %(message)s")
    if os.environ.get("SPENDFUSE_URL"):
        logger.warning("SPENDFUSE_URL is set aside: `run` starts a collector of its own")
    try:
        sys.exit(asyncio.run(_run(rules_path, *child.prepare(arguments))))
    except RulesError as error:
        click.echo(error, err=True)
        sys.exit(1)


async def _run(rules_path: Path | None, arguments: list[str], environment: dict[str, str]) -> int:
    from rich.console import Console

    from spendfuse.link.replay import replay_spools
    from spendfuse_collector.alerts.jobs import flush
    from spendfuse_collector.api.server import bind, serving
    from spendfuse_collector.cli.database import opened_database
    from spendfuse_collector.cli.summary import Summary
    from spendfuse_collector.control.live_rules import LiveRules
    from spendfuse_collector.service import Collector
    from spendfuse_collector.store.database import database_url
    from spendfuse_collector.tokens import Tokens

    home, summary = state_folder(), Summary()
    tokens = Tokens.from_environment(home)
    async with opened_database() as db:
        collector = Collector(db, tokens, rules_path)
        collector.part(LiveRules).command = "run"
        async with serving(collector, bind("127.0.0.1", 0)) as url:
            database = hashlib.sha256(os.fsencode(database_url(home))).hexdigest()[:16]
            spool = home / "spool" / f"run-{database}" / secrets.token_hex(8)
            settings = Settings(home, url=url, app_token=tokens.app[0], spool_folder=spool)
            await asyncio.to_thread(_deliver_abandoned, settings)
            collector.observers.append(summary.observe)
            environment |= {
                "SPENDFUSE_URL": url,
                "SPENDFUSE_APP_TOKEN": tokens.app[0],
                "SPENDFUSE_SPOOL": str(spool),
            }
            with _owning(spool):
                with child.started(arguments, environment) as process:
                    await asyncio.to_thread(process.wait)
                # Workers that were terminated or crashed have left their last calls on disk.
                if not await asyncio.to_thread(replay_spools, settings, _DRAIN_SECONDS):
                    logger.warning("some calls are not in the ledger yet; the next run adds them")
            await flush(collector)
            settings.last_known.unlink(missing_ok=True)
    # In a file or a pipe, lines are not folded.
    console = Console(stderr=True, highlight=False, width=None if sys.stderr.isatty() else 200)
    with contextlib.suppress(OSError):  # the terminal may have gone, and the status still counts
        click.echo(summary.text(console), err=True)
    return child.exit_status(process)


def _deliver_abandoned(settings: Settings) -> None:
    """Add to the ledger what runs that crashed have left, and take back their credit."""
    from spendfuse.link.replay import replay_spools, spool_folders

    for spool in spool_folders(settings.spool.parent):
        with _owning(spool) as abandoned:
            if abandoned:
                replay_spools(replace(settings, spool_folder=spool), _DRAIN_SECONDS)


@contextlib.contextmanager
def _owning(spool: Path) -> Iterator[bool]:
    """Each run has a folder of spools, so that no other run counts its calls under other rules."""
    from spendfuse.link.segments import lock_folder

    with contextlib.ExitStack() as stack:
        owned = False
        with contextlib.suppress(OSError):
            spool.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.callback(os.close, lock_folder(spool))
            owned = True
        yield owned
        if owned:
            with contextlib.suppress(OSError):  # it stays while it holds anything
                spool.rmdir()
