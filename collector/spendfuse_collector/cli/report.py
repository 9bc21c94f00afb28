"""`spendfuse report`."""

import csv
import sys
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from spendfuse_collector.cli.output import print_json, print_table, safe_text
from spendfuse_collector.cli.selection import ask, dollars, selection_options

_COUNTS = {
    "calls": "Calls",
    "refused": "Refused",
    "unpriced": "Unpriced",
    "input_tokens": "Input tokens",
    "output_tokens": "Output tokens",
}
_DOLLARS = {"usd": "Cost", "estimated_usd": "Of it estimated"}
_FIGURES = _COUNTS | _DOLLARS
_SHOWN_IF_ANY = ("refused", "unpriced", "estimated_usd")
_PERIOD_CHARS = {"day": 10, "week": 10, "month": 7}
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


@click.command("report")
@click.option("--by", multiple=True, help="Labels, and hour, day, week or month: --by tenant,day.")
@click.option("--since", help="7d, today, 2027-01-31, ... Default: all time.")
@selection_options
@click.option("--limit", type=click.IntRange(1), help="Only the first rows.")
@click.option("--json", "as_json", is_flag=True, help="Print what GET /v1/spend returns.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, safe to open in a spreadsheet.")
def command(
    filters: tuple[str, ...],
    by: tuple[str, ...],
    since: str | None,
    until: str | None,
    limit: int | None,
    as_json: bool,
    as_csv: bool,
    file: Path | None,
    rules: Path | None,
) -> None:
    """Show spend by label and time.

    \b
      spendfuse report --by tenant --since 30d
      spendfuse report --by day,model tenant=acme --csv
    """
    if as_json and as_csv:
        raise click.UsageError("choose --json or --csv, not both")
    names = list(dict.fromkeys(",".join(by).replace(",", " ").split()))
    options = {"by": ",".join(names), "since": since, "until": until, "limit": limit}
    report = ask("/v1/spend", filters, options, file, rules)
    if as_json:
        print_json(report)
        return
    (_print_csv if as_csv else _print_table)(names, report["rows"])
    _warn_of_missing(**report.get("missing", {}))


def _print_table(by: list[str], rows: list[dict[str, Any]]) -> None:
    totals = {name: sum(Decimal(row[name]) for row in rows) for name in _FIGURES}
    if not any(totals.values()):
        click.echo("No calls.")
        return
    shown = [name for name in _FIGURES if totals[name] or name not in _SHOWN_IF_ANY]
    headings = [_FIGURES[name] for name in shown]

    def figures(row: dict[str, Any]) -> list[str]:
        return [_figure(name, Decimal(row[name])) for name in shown]

    print_table(
        [*(name.capitalize() for name in by), *headings],
        [[*(_label(name, row[name]) for name in by), *figures(row)] for row in rows],
        right=headings,
        total=["Total", *[""] * (len(by) - 1), *figures(totals)] if len(rows) > 1 else None,
    )
    if totals["unpriced"]:
        click.echo(
            "\nUnpriced calls are not in the cost. Find their models with --by model, and add "
            "those under `prices`."
        )


def _figure(name: str, amount: Decimal) -> str:
    return dollars(amount) if name in _DOLLARS else f"{amount:,}"


def _label(name: str, value: str | None) -> str:
    if value is None:
        return "(none)"
    if name == "hour":  # with its offset, since a clock repeats an hour each autumn
        return f"{value[:10]} {value[11:16]} {value[19:]}"
    return value[: _PERIOD_CHARS.get(name)]


def _print_csv(by: list[str], rows: list[dict[str, Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*by, *_FIGURES])
    for row in rows:
        writer.writerow([*(_inert(row[name] or "") for name in by), *map(row.get, _FIGURES)])


def _inert(text: str) -> str:
    """A cell that no spreadsheet runs as a formula, even one that splits cells at semicolons."""
    parts = safe_text(text).split(";")
    return ";".join(f"'{p}" if p.lstrip(' "').startswith(_FORMULA_STARTS) else p for p in parts)


def _warn_of_missing(dropped_calls: int = 0, lost_processes: int = 0) -> None:
    if dropped_calls:
        click.echo(f"\nCalls dropped by full spools, and not shown: {dropped_calls:,}.", err=True)
    if lost_processes:
        click.echo(
            f"\nLost processes, whose last calls may be missing: {lost_processes:,}.", err=True
        )
