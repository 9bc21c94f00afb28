"""`spendfuse init`."""

import shlex
from pathlib import Path

import click

STARTER = """\
# Spendfuse rules. Every rule that matches a call applies to it.
# After an edit, `spendfuse check FILE` finds mistakes and says each rule back in plain words.

timezone: UTC                  # where a day starts, such as Europe/Berlin

rules:
  - name: reply                # also keeps small what each call holds while it runs
    per: call
    limit: {output_tokens: 4000}

  - name: request              # one invoke or stream, with all that happens beneath it
    per: run
    limit: {usd: 0.50, calls: 25, tool_repeats: 3}

  - name: process-daily        # each process counts by itself, from its start
    per: process
    window: day
    limit: {usd: 20}

# Limits that all processes share need a collector: `spendfuse run` or `spendfuse serve`.
#  - name: tenant-daily        # the tenant comes from metadata={"tenant": ...}
#    per: tenant
#    window: day
#    limit: {usd: 5}
#
#  - name: company
#    window: month
#    limit: {usd: 500}
#    alert: {at: [80%, 100%], forecast: true}
#
#receivers:
#  ops:
#    slack: {webhook_url: "${SLACK_WEBHOOK_URL}"}
"""


@click.command("init")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path), default="budget.yaml")
def command(file: Path) -> None:
    """Write a starter rules file. FILE is budget.yaml unless given, and is never overwritten."""
    try:
        with file.open("x", encoding="utf-8") as starter:
            starter.write(STARTER)
    except FileExistsError:
        raise click.ClickException(f"{file} exists and is unchanged; name another file") from None
    except OSError as error:
        raise click.ClickException(f"{file} can't be written: {error.strerror}") from None
    name = shlex.quote(str(file))
    click.echo(
        f"Wrote {file}. Next:\n"
        f"  spendfuse check {name}\n"
        f"  spendfuse run --rules {name} -- python app.py"
    )
