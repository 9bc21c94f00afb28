"""`spendfuse resume`."""

from collections.abc import Mapping, Sequence

import click

from spendfuse.wire.kills import describe
from spendfuse_collector.cli.client import call
from spendfuse_collector.cli.kill import print_kills, read_match
from spendfuse_collector.cli.output import print_json, safe_text


@click.command("resume")
@click.argument("words", metavar="[ID | LABEL=VALUE]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Lift every kill in force.")
@click.option("--reason", default="", help="For the log and alerts.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(words: Sequence[str], everything: bool, reason: str, as_json: bool) -> None:
    """Lift kills: by id, or those that were made with exactly these labels.

    \b
      spendfuse resume 3f9c1a7be204
      spendfuse resume tenant=acme --reason "fixed"
    """
    if bool(words) == everything:
        raise click.UsageError("give a kill's id (see `spendfuse kill --list`), labels or --all")
    ids = {word for word in words if "=" not in word}
    match = _comparable(read_match([word for word in words if "=" in word]))
    kills = {kill["id"]: kill for kill in call("GET", "/v1/kills")["rows"]}
    by_labels = {
        id_ for id_, kill in kills.items() if match and _comparable(kill["match"]) == match
    }
    if ids - kills.keys() or (match and not by_labels):
        if kills:
            print_kills(list(kills.values()), err=True)
        missing = " ".join(ids - kills.keys() or [word for word in words if word not in ids])
        raise click.ClickException(f"no kill of {safe_text(missing)} is in force")
    chosen = [id_ for id_ in kills if everything or id_ in ids or id_ in by_labels]
    lifted = [call("DELETE", f"/v1/kills/{id_}", params={"reason": reason}) for id_ in chosen]
    if as_json:
        print_json({"rows": lifted})
        return
    for kill in lifted:
        click.echo(safe_text(f"Resumed {describe(kill['match'])} (kill {kill['id']})."))
    if not lifted:
        click.echo("No kill is in force.")
    elif others := [kill for id_, kill in kills.items() if id_ not in chosen]:
        click.echo("\nStill in force:")
        print_kills(others)


def _comparable(match: Mapping[str, Sequence[str]]) -> dict[str, set[str]]:
    return {label.lower(): set(globs) for label, globs in match.items()}
