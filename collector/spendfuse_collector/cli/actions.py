"""`spendfuse actions`."""

import click

from spendfuse_collector.cli.client import call
from spendfuse_collector.cli.kill import local_time
from spendfuse_collector.cli.output import print_json, print_table

_COLUMNS = ("action", "subject", "detail", "origin", "reason")


@click.command("actions")
@click.option("--limit", type=click.IntRange(1, 1000), default=30, show_default=True)
@click.option("--offset", type=click.IntRange(0), default=0, help="Skip this many.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(limit: int, offset: int, as_json: bool) -> None:
    """Show who killed, resumed, raised or released what, and why. The newest first."""
    answer = call("GET", "/v1/actions", params={"limit": limit, "offset": offset})
    if as_json:
        print_json(answer)
    elif rows := [(local_time(row["at"]), *map(row.get, _COLUMNS)) for row in answer["rows"]]:
        print_table(("time", *_COLUMNS), rows)
    else:
        click.echo("The log is empty.")
