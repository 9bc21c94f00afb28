"""`spendfuse schema`."""

import json

import click

from spendfuse.rules.schema import rules_schema


@click.command("schema")
def command() -> None:
    """Print the JSON Schema of rules files, for completion in editors.

    \b
    spendfuse schema > spendfuse.schema.json
    Then start the rules file with:
    # yaml-language-server: $schema=spendfuse.schema.json
    """
    click.echo(json.dumps(rules_schema(), indent=2))
