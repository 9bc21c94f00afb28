"""What a person sees while a command reads a large ledger call by call."""

import contextlib
from collections.abc import Iterator

import click

from spendfuse_collector.cli.client import call

_MANY_CALLS = 50_000


@contextlib.contextmanager
def reading_ledger(since: str | None, until: str | None) -> Iterator[None]:
    """Says on standard error how much there is to read, and in a terminal, for how long so far."""
    [total] = call("GET", "/v1/spend", params={"since": since, "until": until})["rows"]
    calls = total["calls"] + total["refused"]
    if calls < _MANY_CALLS:
        yield
        return

    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    click.echo(f"Reading {calls:,} calls, one by one. A later --since makes it quicker.", err=True)
    console = Console(stderr=True)
    columns = SpinnerColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        bar.add_task("", total=None)
        yield
