"""`spendfuse budgets`."""

from collections.abc import Mapping, Sequence
from typing import Any

import click

from spendfuse.rules.measures import format_amount, parse_amount
from spendfuse.rules.model import format_key
from spendfuse_collector.cli.client import call
from spendfuse_collector.cli.kill import local_time, read_match
from spendfuse_collector.cli.output import print_json, print_table

Row = Mapping[str, Any]


@click.command("budgets")
@click.argument("search", default="")
@click.option("--limit", type=click.IntRange(1, 1000), default=100, help="How many to show.")
@click.option("--offset", type=click.IntRange(0), default=0, help="How many to skip.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(search: str, limit: int, offset: int, as_json: bool) -> None:
    """List the shared accounts of the current windows, fullest first.

    SEARCH is part of a rule's name or of a label's value, or LABEL=VALUE. What is held is lent to
    running programs, or spent and on its way to the ledger.
    """
    answer = call("GET", "/v1/budgets", params={"q": search, "limit": limit, "offset": offset})
    rows = answer["rows"]
    if as_json:
        print_json(answer)
    elif not rows:
        click.echo("No account matches." if search else "No shared account is in use.")
    else:
        print_table(
            ("rule", "account", "measure", "spent", "held", "limit", "used", "resets", ""),
            [_cells(row) for row in rows],
            right={"spent", "held", "limit", "used"},
        )
        if len(rows) == limit:
            click.echo(f"For more, add --offset {offset + limit}")


def read_key(pairs: Sequence[str]) -> dict[str, str]:
    """The labels that name one account."""
    match = read_match(pairs)
    if any(len(values) > 1 for values in match.values()):
        raise click.UsageError("a label is given twice; name one account")
    return {label: value for label, (value,) in match.items()}


def account_of(row: Row) -> str:
    key = format_key(tuple(row["key"].items()))
    return f"{row['rule']} ({key})" if key else str(row["rule"])


def amount_of(row: Row, figure: str) -> str:
    return format_amount(row["measure"], parse_amount(row["measure"], row[figure]))


def _cells(row: Row) -> tuple[str, ...]:
    spent, limit = (parse_amount(row["measure"], row[figure]) for figure in ("spent", "limit"))
    return (
        row["rule"],
        format_key(tuple(row["key"].items())) or "(all)",
        row["measure"],
        *(amount_of(row, figure) for figure in ("spent", "held", "limit")),
        f"{spent * 100 // limit if limit else 100}%",
        local_time(row["resets_at"]) if row["resets_at"] else "never",
        "exhausted" if row["exhausted"] else "",
    )
