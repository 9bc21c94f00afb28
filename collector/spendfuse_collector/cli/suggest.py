"""`spendfuse suggest`."""

import click

from spendfuse_collector.cli.client import call
from spendfuse_collector.cli.output import print_json
from spendfuse_collector.cli.progress import reading_ledger


@click.command("suggest")
@click.option("--since", help="Such as 7d or 2027-01-01. Default: the whole ledger.")
@click.option("--until", help="Default: now.")
@click.option("--json", "as_json", is_flag=True, help="Print what GET /v1/suggest returns.")
def command(since: str | None, until: str | None, as_json: bool) -> None:
    """Print a rules file with headroom above real use, for each call, run, session and tenant."""
    with reading_ledger(since, until):
        period = {"since": since, "until": until}
        suggestion = call("GET", "/v1/suggest", params=period, timeout_seconds=None)
    if as_json:
        print_json(suggestion)
    elif suggestion["rows"]:
        click.echo(suggestion["text"], nl=False)
    else:
        raise click.ClickException(
            "the ledger has no calls to learn from; record some with `spendfuse run`, "
            "or start from `spendfuse init`"
        )
