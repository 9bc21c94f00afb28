"""`spendfuse raise`."""

from collections.abc import Sequence
from urllib.parse import quote

import click

from spendfuse_collector.cli.budgets import account_of, amount_of, read_key
from spendfuse_collector.cli.client import call
from spendfuse_collector.cli.kill import local_time
from spendfuse_collector.cli.output import print_json, safe_text


@click.command("raise")
@click.argument("rule")
@click.argument("pairs", metavar="[LABEL=VALUE]...", nargs=-1)
@click.option("--usd", metavar="AMOUNT", help="The new limit in dollars.")
@click.option("--tokens", metavar="COUNT", help="The new limit of tokens.")
@click.option("--input-tokens", metavar="COUNT", help="The new limit of input tokens.")
@click.option("--output-tokens", metavar="COUNT", help="The new limit of output tokens.")
@click.option("--calls", metavar="COUNT", help="The new limit of calls.")
@click.option("--reason", default="", help="For the log and alerts.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    rule: str, pairs: Sequence[str], reason: str, as_json: bool, **amounts: str | None
) -> None:
    """Raise one account's limit until its current window ends.

    Give the new limit, not what to add. Waiting and new calls can use it at once.

    \b
      spendfuse raise tenant-daily tenant=acme --usd 50 --reason "launch day"
      spendfuse raise company --usd 6000
    """
    given = {measure: amount for measure, amount in amounts.items() if amount is not None}
    if not given:
        raise click.UsageError("give the new limit, such as --usd 50")
    path = f"/v1/limits/{quote(rule, safe='')}/raise"
    answer = call("POST", path, params=read_key(pairs), json=given | {"reason": reason})
    if as_json:
        print_json(answer)
        return
    for row in answer["rows"]:
        unit = "" if row["measure"] == "usd" else f" {row['measure']}"
        until = f"until {local_time(row['resets_at'])}" if row["resets_at"] else "for good"
        limit, spent = amount_of(row, "limit"), amount_of(row, "spent")
        click.echo(safe_text(f"Raised {account_of(row)} to {limit}{unit} {until}; {spent} spent."))
