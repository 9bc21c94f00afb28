"""`spendfuse kill`."""

import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import click

from spendfuse.wire.kills import describe
from spendfuse_collector.cli.client import call
from spendfuse_collector.cli.output import print_json, print_table, safe_text
from spendfuse_collector.words import counted

_APPLY_SECONDS = 3.0


@click.command("kill")
@click.argument("pairs", metavar="[LABEL=VALUE]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Stop every call of every program.")
@click.option("--for", "duration", metavar="TIME", help="Such as 90s or 1h. Else until lifted.")
@click.option("--reason", default="", help="For the log, alerts and on_kill.")
@click.option("--list", "only_list", is_flag=True, help="Show the kills in force.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    pairs: Sequence[str],
    everything: bool,
    duration: str | None,
    reason: str,
    only_list: bool,
    as_json: bool,
) -> None:
    """Refuse the calls that have these labels, and cut those that are running.

    A value may be a glob, and a label may be repeated for several values.

    \b
      spendfuse kill tenant=acme --for 1h --reason "runaway agent"
      spendfuse kill run=0af7651916cd43dd
      spendfuse kill --all
    """
    if bool(pairs) + everything + only_list != 1:
        raise click.UsageError("give labels, such as tenant=acme, or else --all or --list")
    if only_list:
        answer = call("GET", "/v1/kills")
        return print_json(answer) if as_json else print_kills(answer["rows"])
    what = {"all": True} if everything else {"match": read_match(pairs)}
    kill = _once_applied(call("POST", "/v1/kills", json=what | {"reason": reason, "for": duration}))
    if as_json:
        return print_json(kill)
    click.echo(safe_text(f"Killed {describe(kill['match'])} until {_end_of(kill)}."))
    applied, processes = kill["applied"], kill["processes"]
    click.echo(f"Applied by {applied:,} of {counted(processes, 'live process', 'live processes')}.")
    if applied < processes:
        click.echo("The others have not answered yet; see: spendfuse kill --list")
    click.echo(f"To lift it: spendfuse resume {kill['id']}")
    return None


def read_match(pairs: Sequence[str]) -> dict[str, list[str]]:
    match: dict[str, list[str]] = {}
    for pair in pairs:
        label, _, value = pair.partition("=")
        if not (label and value):
            raise click.UsageError(f"`{safe_text(pair)}` is not LABEL=VALUE, such as tenant=acme")
        # As reports show the calls that lack the label.
        match.setdefault(label, []).append("" if value == "(none)" else value)
    return match


def print_kills(kills: Sequence[dict[str, Any]], *, err: bool = False) -> None:
    if not kills:
        click.echo("No kill is in force.")
        return
    print_table(
        ("id", "stops", "until", "applied", "origin", "reason"),
        [
            (
                kill["id"],
                describe(kill["match"]),
                _end_of(kill),
                f"{kill['applied']} of {kill['processes']}",
                kill["origin"],
                kill["reason"],
            )
            for kill in kills
        ],
        err=err,
    )


def local_time(iso_time: str) -> str:
    return f"{datetime.fromisoformat(iso_time).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def _end_of(kill: dict[str, Any]) -> str:
    return local_time(kill["expires_at"]) if kill["expires_at"] else "lifted"


def _once_applied(kill: dict[str, Any]) -> dict[str, Any]:
    deadline = time.monotonic() + _APPLY_SECONDS
    while kill["applied"] < kill["processes"] and time.monotonic() < deadline:
        time.sleep(0.1)
        rows = call("GET", "/v1/kills")["rows"]
        kill = next((row for row in rows if row["id"] == kill["id"]), kill)
    return kill
