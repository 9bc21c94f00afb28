"""`spendfuse test`."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import click

from spendfuse.rules.problems import RulesError
from spendfuse_collector.cli.output import safe_text
from spendfuse_collector.replay.engine import Effect
from spendfuse_collector.replay.trials import Verdict, run_tests


@click.command("test")
@click.argument(
    "files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
def command(files: tuple[Path, ...]) -> None:
    """Run unit tests of rules on a made-up clock. Exits with 1 if any fails.

    \b
    rules: budget.yaml
    tests:
      - name: a tenant stops at its limit
        labels: {tenant: acme}
        calls:
          - {usd: 0.20, times: 3}
        expect:  # all that happens
          - {call: 2, alert: tenant-daily, at: 80%}
          - {call: 3, refused: tenant-daily}
    """
    passes = []
    for file in files:
        try:
            verdicts = run_tests(file)
        except RulesError as error:
            click.echo(error, err=True)
            sys.exit(1)
        for verdict in verdicts:
            _print(file, verdict)
            passes.append(verdict.passed)
    click.echo(f"\n{passes.count(True)} passed, {passes.count(False)} failed")
    sys.exit(0 if all(passes) else 1)


def _print(file: Path, verdict: Verdict) -> None:
    if verdict.passed:
        click.echo(click.style("ok    ", fg="green") + safe_text(verdict.name))
        return
    click.echo(
        click.style("FAIL  ", fg="red") + safe_text(f"{verdict.name} ({file}:{verdict.line})")
    )
    for heading, differences in (
        ("expected, but didn't happen:", verdict.missing),
        ("happened, but wasn't expected:", verdict.unexpected),
    ):
        if differences:
            click.echo(f"      {heading}")
            for line in _as_expectations(differences):
                click.echo(f"        {safe_text(line)}")


def _as_expectations(differences: list[tuple[int, Effect]]) -> Iterator[str]:
    """Lines that can be pasted under `expect`, with runs of calls as ranges."""
    alike = defaultdict(list)
    for number, effect in differences:
        alike[effect.kind, effect.rule, effect.cause, effect.percent].append((number, effect))
    stretches = [
        [difference for _, difference in stretch]
        for group in alike.values()
        for _, stretch in groupby(enumerate(group), lambda item: item[1][0] - item[0])
    ]
    for stretch in sorted(stretches, key=lambda stretch: stretch[0][0]):
        (first, effect), (last, _) = stretch[0], stretch[-1]
        calls = first if first == last else f"{first}-{last}"
        plain = re.fullmatch(r"\w[\w.-]*", effect.rule)
        rule = effect.rule if plain else json.dumps(effect.rule, ensure_ascii=False)
        detail = f", at: {effect.percent:g}%" if effect.percent else ""
        detail += f", cause: {effect.cause}" if effect.cause else ""
        remark = f"  # {effect.message}" if effect.message else ""
        yield f"- {{call: {calls}, {effect.kind}: {rule}{detail}}}{remark}"
