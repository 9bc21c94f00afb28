"""The `spendfuse` command. Each subcommand is imported only when it is used."""

import importlib
from typing import Any

import click

from spendfuse.errors import ConfigurationError

# Name: its module, and the line that `--help` shows.
COMMANDS = {
    "Rules": {
        "init": ("init", "Write a starter rules file."),
        "check": ("check", "Find mistakes in a rules file, and say it back in plain words."),
        "test": ("try_rules", "Run unit tests of rules on a made-up clock."),
        "backtest": ("backtest", "Replay the ledger under a rules file."),
        "suggest": ("suggest", "Print rules that fit real use."),
        "schema": ("schema", "Print the JSON Schema of a rules file."),
    },
    "Running": {
        "run": ("run", "Run a command under rules, and print what it spent."),
        "serve": ("serve", "Run the collector."),
        "migrate": ("migrate", "Bring the collector's database up to date."),
        "doctor": ("doctor", "Check the set-up, and say how to mend it."),
    },
    "Spend": {
        "report": ("report", "Show spend by label and time."),
        "audit": ("audit", "Find waste, ranked by dollars."),
        "budgets": ("budgets", "List accounts, fullest first."),
    },
    "Control": {
        "kill": ("kill", "Stop the calls that have some labels."),
        "resume": ("resume", "Lift a kill."),
        "raise": ("raise_limit", "Raise one account's limit for its current window."),
        "release": ("release", "Free credit that lost processes hold."),
        "actions": ("actions", "Show the log of kills, resumes, raises and releases."),
    },
}
_MODULES = {name: module for group in COMMANDS.values() for name, (module, _) in group.items()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"spendfuse_collector.cli.{_MODULES[cmd_name]}")
        command: click.Command = module.command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _MODULES))
        for heading, group in COMMANDS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), line) for name, (_, line) in group.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ModuleNotFoundError as error:
            if (error.name or "").startswith("spendfuse"):
                raise
            raise click.ClickException(
                f"this command needs the collector extra ({error.name} is missing): "
                "install spendfuse[collector] from where you got Spendfuse, as in "
                "pip install './spendfuse[collector]'"
            ) from None
        except ConfigurationError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="spendfuse")
def main() -> None:
    """Price every model call, and stop the one that would break a budget."""
