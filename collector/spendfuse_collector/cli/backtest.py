"""`spendfuse backtest`."""

import sys
from pathlib import Path
from typing import Any

import click

from spendfuse.rules.model import format_key
from spendfuse.rules.problems import RulesError
from spendfuse_collector.cli.check import checked_rules
from spendfuse_collector.cli.client import call
from spendfuse_collector.cli.output import print_json, print_table, safe_text
from spendfuse_collector.cli.progress import reading_ledger
from spendfuse_collector.cli.selection import dollars
from spendfuse_collector.words import counted

_ALWAYS_SHOWN = ("refused", "cut")
_COUNTS = (*_ALWAYS_SHOWN, "trimmed", "downgraded", "waited", "alerts", "kills")


@click.command("backtest")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--since", help="Such as 7d or 2027-01-01. Default: the whole ledger.")
@click.option("--until", help="Default: now.")
@click.option("--json", "as_json", is_flag=True, help="Print what POST /v1/backtest returns.")
def command(file: Path, since: str | None, until: str | None, as_json: bool) -> None:
    """Replay the ledger under a rules file, and show what each rule would have done."""
    try:
        rules = checked_rules(file)
    except RulesError as error:
        click.echo(error, err=True)
        sys.exit(1)
    body = {"rules": rules.to_wire(), "since": since, "until": until}
    with reading_ledger(since, until):
        report = call("POST", "/v1/backtest", json=body, timeout_seconds=None)
    if as_json:
        print_json(report)
    elif report["calls"]:
        _print(report)
    else:
        click.echo("The ledger has no calls to replay. Record some with `spendfuse run`.")


def _print(report: dict[str, Any]) -> None:
    rows = report["rows"]
    first, last = (report[at][:16].replace("T", " ") for at in ("first_call_at", "last_call_at"))
    before, after = dollars(report["usd"]), dollars(report["usd_under_rules"])
    click.echo(
        f"{counted(report['calls'], 'call')} from {first} to {last}\n"
        f"They cost {before}; under these rules, {after}.\n"
    )
    counts = [c for c in _COUNTS if c in _ALWAYS_SHOWN or any(row[c] for row in rows)]
    figures = [*counts, "accounts"]
    headings = [*(figure.capitalize() for figure in figures), "Saved"]
    print_table(
        ["Rule", *headings, "Most hit"],
        (_cells(row, figures) for row in rows),
        right=headings,
    )
    notes = [
        f"{row['rule']}: {counted(count, 'call')} refused for a model with no price; see `prices`."
        for row in rows
        if (count := row["causes"].get("unpriced"))
    ]
    if notes := notes + report["notes"]:
        click.echo("\n" + "\n".join(f"Note: {safe_text(note)}" for note in notes))


def _cells(row: dict[str, Any], figures: list[str]) -> list[str]:
    most_hit = format_key(tuple(row["top_accounts"][0]["key"].items())) if row["accounts"] else ""
    return [row["rule"], *(f"{row[f]:,}" for f in figures), dollars(row["saved_usd"]), most_hit]
