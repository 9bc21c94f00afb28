"""What `report` and `audit` share: label filters, and a file of spans in place of the ledger."""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from spendfuse.rules.measures import NANO_PER_USD, format_amount
from spendfuse_collector.cli.output import safe_text

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_OPTIONS = (
    click.argument("filters", nargs=-1, metavar="[LABEL=VALUE]..."),
    click.option("--until", help="The same; not included. Default: now."),
    click.option("--file", type=_FILE, help="Read exported spans (OTLP JSON lines) instead."),
    click.option("--rules", type=_FILE, help="With --file: the labels, prices and time zone."),
)


def selection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `filters`, `until`, `file` and `rules`. It goes straight after `--since`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def ask(
    path: str,
    filters: Sequence[str],
    options: Mapping[str, object],
    file: Path | None,
    rules: Path | None,
) -> Any:
    """The route's JSON, from the ledger or from the file. Options that are unset are left out."""
    from spendfuse_collector.cli.client import call

    if rules and not file:
        raise click.UsageError("--rules goes with --file; the ledger is already priced")
    params = [*map(_filter, filters), *((name, value) for name, value in options.items() if value)]
    if not file:
        return call("GET", path, params=params)

    from spendfuse_collector.cli.span_file import database_from_file

    with database_from_file(file, rules) as database:
        return call("GET", path, params=params, database=database)


def dollars(usd: str | Decimal) -> str:
    """An exact amount from JSON, rounded for people."""
    return format_amount("usd", int(Decimal(usd) * NANO_PER_USD))


def _filter(text: str) -> tuple[str, str]:
    label, equals, value = text.partition("=")
    if not equals or not label.strip():
        raise click.UsageError(f"`{safe_text(text)}` is not a filter such as tenant=acme")
    return label.strip(), value
