"""`spendfuse check`."""

import sys
from collections.abc import Iterable
from pathlib import Path

import click

from spendfuse.rules.advice import advise
from spendfuse.rules.document import parse_document, read_file
from spendfuse.rules.loader import read_rules
from spendfuse.rules.model import RuleSet
from spendfuse.rules.problems import Mistake, RulesError, printable, quoted
from spendfuse.rules.wording import describe_rule, describe_settings
from spendfuse_collector.words import counted

_NO_RECEIVER = "unknown receiver {}: add it under `receivers`"


@click.command("check")
@click.argument("file", type=click.Path(path_type=Path))
def command(file: Path) -> None:
    """Find every mistake in a rules file, or say it back in plain words.

    Exits with 1 if there are mistakes. Notes don't count as mistakes.
    """
    try:
        rules = checked_rules(file)
    except RulesError as error:
        click.echo(error, err=True)
        sys.exit(1)
    for rule in rules.rules:
        click.secho(rule.name, bold=True)
        _paragraph(f"  {sentence}" for sentence in describe_rule(rule, rules))
    _paragraph(describe_settings(rules))
    _paragraph(f"Note: {note}" for note in advise(rules))
    click.secho(printable(f"{file} is valid: {counted(len(rules.rules), 'rule')}."), fg="green")


def checked_rules(file: Path) -> RuleSet:
    """As `load_rules`, with the mistakes that stop no program: unknown receivers and prices."""
    document = parse_document(read_file(file), str(file))
    rules = read_rules(document)
    mistakes = [
        Mistake(("rules", position, "alert", "to"), _NO_RECEIVER.format(quoted(name)))
        for position, rule in enumerate(rules.rules)
        for name in rule.alert.to
        if name not in rules.receivers
    ]
    if rules.prices or rules.providers:
        from spendfuse.pricing.book import PriceBook  # slow to load

        mistakes += (Mistake(*problem) for problem in PriceBook(rules).problems())
    document.reject(mistakes)
    return rules


def _paragraph(lines: Iterable[str]) -> None:
    if text := "\n".join(map(printable, lines)):
        click.echo(f"{text}\n")
