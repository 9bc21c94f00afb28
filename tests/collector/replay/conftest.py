import pytest
from click.testing import CliRunner

from spendfuse_collector.cli.main import main


@pytest.fixture
def spendfuse_at():
    """Runs a command against a collector."""

    def run(collector, *arguments):
        words = [str(argument) for argument in arguments]
        return CliRunner().invoke(main, words, env=collector.cli_env, catch_exceptions=False)

    return run
