"""`spendfuse doctor`."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from spendfuse.errors import ConfigurationError
from spendfuse.rules.problems import RulesError
from spendfuse.settings import Settings
from spendfuse_collector.cli.check import checked_rules
from spendfuse_collector.cli.checks.collector import check_ledger, check_link
from spendfuse_collector.cli.checks.files import check_receivers, check_rules, check_state_folder
from spendfuse_collector.cli.checks.hooks import check_hooks
from spendfuse_collector.cli.checks.verdicts import Verdict
from spendfuse_collector.cli.output import safe_text
from spendfuse_collector.words import counted

_COLOURS = {"ok": "green", "note": "yellow", "fault": "red"}
_INDENT = " " * 18


@click.command("doctor")
@click.option(
    "--rules",
    "rules_path",
    type=click.Path(path_type=Path),
    help="A rules file to check. Default: SPENDFUSE_RULES.",
)
@click.option("--send", is_flag=True, help="Send a test message to each receiver of that file.")
def command(rules_path: Path | None, send: bool) -> None:
    """Check the hooks, rules, collector, token, spool and prices, and say how to mend each fault.

    Run it with the program's own environment. Exits with 1 if there are faults.
    """
    faults = 0
    for level, topic, text, cure in _examine(rules_path, send):
        faults += level == "fault"
        lines = f"\n{_INDENT}".join(map(safe_text, text.splitlines()))
        click.echo(f"{click.style(f'{level:<7}', _COLOURS[level])}{topic:<11}{lines}")
        if cure:
            click.secho(f"{_INDENT}{safe_text(cure)}", bold=level == "fault")
    click.echo(f"\n{counted(faults, 'fault')} to mend." if faults else "\nNo faults.")
    sys.exit(1 if faults else 0)


def _examine(rules_path: Path | None, send: bool) -> Iterator[Verdict]:
    try:
        settings = Settings.from_environment()
    except ConfigurationError as error:
        yield Verdict("fault", "settings", str(error))
        return
    yield from check_hooks()

    rules = None
    if path := rules_path or settings.rules_path:
        try:
            rules = checked_rules(path)
        except RulesError as error:
            cure = "Mend the file: with a mistake in it, no model call is sent."
            yield Verdict("fault", "rules", str(error), cure)
        else:
            yield from check_rules(path, rules, without_collector=rules_path is None)
    elif not settings.url:
        yield Verdict(
            "note",
            "rules",
            "neither SPENDFUSE_RULES nor SPENDFUSE_URL is set",
            "Set one, or use `spendfuse run`. To check a file: spendfuse doctor --rules FILE",
        )

    if settings.url:
        has_ledger = yield from check_link(settings)
    else:
        database = settings.home / "spendfuse.db"
        has_ledger = bool(os.environ.get("SPENDFUSE_DATABASE_URL")) or database.exists()
    yield from check_state_folder(settings)
    if has_ledger:
        yield from check_ledger(rules)
    if send:
        yield from check_receivers(rules)
