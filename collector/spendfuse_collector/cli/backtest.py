"""`spendfuse backtest`."""

import sys
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from spendfuse.rules.measures import NANO_PER_USD, format_amount
from spendfuse.rules.model import format_key
from spendfuse.rules.problems import RulesError
from spendfuse_collector.cli.check import checked_rules
from spendfuse_collector.cli.client import call
from spendfuse_collector.cli.output import print_json, print_table, safe_text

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
    report = call("POST", "/v1/backtest", json=body)
    if as_json:
        print_json(report)
    elif report["calls"]:
        _print(report)
    else:
        click.echo("The ledger has no calls to replay. Record some with `spendfuse run`.")


def _print(report: dict[str, Any]) -> None:
    rows = report["rows"]
    click.echo(
        f"{report['calls']:,} calls from {report['first_call_at']} to {report['last_call_at']}\n"
        f"They cost {_usd(report['usd'])}; under these rules, {_usd(report['usd_under_rules'])}.\n"
    )
    counts = [c for c in _COUNTS if c in _ALWAYS_SHOWN or any(row[c] for row in rows)]
    figures = [*counts, "accounts"]
    headings = [*(figure.capitalize() for figure in figures), "Saved"]
    print_table(
        ["Rule", *headings, "Most hit"],
        (
            [row["rule"], *(f"{row[f]:,}" for f in figures), _usd(row["saved_usd"]), _most_hit(row)]
            for row in rows
        ),
        right=headings,
    )
    notes = [
        f"{row['rule']}: {count:,} call(s) refused because their model has no price; see `prices`."
        for row in rows
        if (count := row["causes"].get("unpriced"))
    ]
    if notes := notes + report["notes"]:
        click.echo("\n" + "\n".join(f"Note: {safe_text(note)}" for note in notes))


def _most_hit(row: dict[str, Any]) -> str:
    return format_key(tuple(row["top_accounts"][0]["key"].items())) if row["top_accounts"] else ""


def _usd(text: str) -> str:
    return format_amount("usd", int(Decimal(text) * NANO_PER_USD))
