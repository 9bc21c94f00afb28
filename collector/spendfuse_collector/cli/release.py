"""`spendfuse release`."""

from collections.abc import Sequence

import click

from spendfuse.wire.leases import SILENT_SECONDS
from spendfuse_collector.cli.budgets import account_of, amount_of, read_key
from spendfuse_collector.cli.client import call
from spendfuse_collector.cli.output import print_json, print_table


@click.command("release")
@click.argument("words", metavar="[RULE] [LABEL=VALUE]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="On every account of every rule.")
@click.option("--reason", default="", help="For the log.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(words: Sequence[str], everything: bool, reason: str, as_json: bool) -> None:
    """Free credit that is stuck: a lost process's, or kept for calls with an unknown outcome.

    Some of it may have been spent unseen, and the bill can pass the limit by that much.

    \b
      spendfuse release tenant-daily tenant=acme
      spendfuse release --all
    """
    if bool(words) == everything:
        raise click.UsageError("name a rule or labels, such as tenant=acme, or else give --all")
    rule = words[0] if words and "=" not in words[0] else None
    key = read_key(words[1:] if rule else words)
    answer = call("POST", "/v1/releases", json={"rule": rule, "key": key, "reason": reason})
    if as_json:
        print_json(answer)
    elif not answer["rows"]:
        click.echo(
            "No credit is stuck there. A process's credit can be released once it has been "
            f"silent for {SILENT_SECONDS:g} s."
        )
    else:
        print_table(
            ("account", "measure", "released", "still held"),
            [
                (
                    account_of(row),
                    row["measure"],
                    amount_of(row, "released"),
                    amount_of(row, "held"),
                )
                for row in answer["rows"]
            ],
            right={"released", "still held"},
        )
