"""`spendfuse audit`."""

import gc
import shutil
import textwrap
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from spendfuse_collector.cli.output import print_json, safe_text
from spendfuse_collector.cli.progress import reading_ledger
from spendfuse_collector.cli.selection import ask, dollars, selection_options
from spendfuse_collector.words import counted

_SHOWN_FINDINGS = 10
_INDENT = "   "
_WIDEST = 100
_ALL_TIME = "1970-01-02"


@click.command("audit")
@click.option("--since", help="7d, today, 2027-01-31, ... Default: the last 24 hours with calls.")
@selection_options
@click.option("--json", "as_json", is_flag=True, help="Print what GET /v1/audit returns.")
def command(
    filters: tuple[str, ...],
    since: str | None,
    until: str | None,
    file: Path | None,
    rules: Path | None,
    as_json: bool,
) -> None:
    """Find waste, ranked by dollars, each with its evidence and its fix.

    \b
      spendfuse audit --since 7d service=support
      spendfuse audit --file spans.jsonl
    """
    gc.set_threshold(20_000)  # the default spends a third of a long audit looking for cycles
    options = {"since": since or (_ALL_TIME if file else None), "until": until}
    # A file has a bar of its own, and the default range is short.
    with reading_ledger(since, until) if since and not file else nullcontext():
        report = ask("/v1/audit", filters, options, file, rules)
    if as_json:
        print_json(report)
        return
    if not report["calls"]:
        click.echo("No calls to audit." + ("" if file else " Record some with `spendfuse run`."))
        return

    findings = report["findings"]
    start = "" if file and not since else f" since {report['since'][:16].replace('T', ' ')}"
    calls = counted(report["calls"], "call")
    verdict = "What to change, dearest first:" if findings else "No waste found."
    click.echo(f"Audited {calls}{start}, costing {dollars(report['usd'])}. {verdict}")
    for rank, finding in enumerate(findings[:_SHOWN_FINDINGS], 1):
        _print_finding(rank, finding)
    for note in _notes(report):
        click.echo("\n" + _wrapped(note, ""))


def _print_finding(rank: int, finding: dict[str, Any]) -> None:
    place = ", ".join(f"{name} {finding[name]}" for name in ("service", "stage") if finding[name])
    click.secho(f"\n{rank}. {finding['title']} ({finding['kind']})", bold=True)
    figures = (
        f"{dollars(finding['usd'])} spent on {finding['tokens']:,} tokens; "
        f"about {dollars(finding['saving_usd'])} can be saved."
    )
    paragraphs = (place and f"In {place}.", figures, finding["evidence"], f"Fix: {finding['fix']}")
    for paragraph in filter(None, paragraphs):
        click.echo(_wrapped(paragraph, _INDENT))
    if snippet := finding["rule"] or finding["code"]:
        lines = [f"{_INDENT}  {safe_text(line)}" for line in snippet.split("\n")]
        click.secho("\n" + "\n".join(lines) + "\n", fg="cyan")
    click.secho(_wrapped(f"Example runs: {', '.join(finding['run_ids'])}", _INDENT), dim=True)


def _notes(report: dict[str, Any]) -> list[str]:
    notes = []
    if unshown := len(report["findings"][_SHOWN_FINDINGS:]):
        notes.append(f"And {counted(unshown, 'smaller finding')}; see --json, or filter by label.")
    if len(report["findings"]) > 1:
        notes.append("Findings can overlap, so their savings don't add up.")
    if count := report["unshaped_calls"]:
        notes.append(
            f"Calls that Spendfuse did not record itself ({count:,}) say nothing of their prompts, "
            "and were checked only for failed attempts and outliers."
        )
    if count := report["unpriced_calls"]:
        notes.append(f"Unpriced calls ({count:,}) are in the tokens but not in the dollars.")
    return notes


def _wrapped(text: str, indent: str) -> str:
    width = min(max(shutil.get_terminal_size().columns, 40), _WIDEST)
    return textwrap.fill(
        safe_text(text),
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
    )
