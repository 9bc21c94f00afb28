import socket
import subprocess
import sys

from click.testing import CliRunner

from spendfuse_collector.cli.main import main

WITHOUT_EXTRA = """
import sys
sys.modules.update(dict.fromkeys(["fastapi", "sqlalchemy", "uvicorn", "alembic"]))
from spendfuse_collector.cli.main import main
main()
"""


def without_extra(*arguments):
    command = [sys.executable, "-c", WITHOUT_EXTRA, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_every_command_that_help_lists_has_help_of_its_own():
    listing = CliRunner().invoke(main, ["--help"]).stdout

    for name in main.list_commands(None):
        assert f"  {name} " in listing
        assert CliRunner().invoke(main, [name, "--help"]).exit_code == 0


def test_without_the_extra_check_works_and_serve_says_what_to_install(tmp_path):
    (tmp_path / "rules.yaml").write_text("timezone: UTC")

    assert without_extra("check", tmp_path / "rules.yaml").returncode == 0
    assert "spendfuse[collector]" in without_extra("serve").stderr


def test_migrate_can_be_repeated(database_url):
    for _ in range(2):
        result = CliRunner().invoke(main, ["migrate"], env={"SPENDFUSE_DATABASE_URL": database_url})
        assert "up to date" in result.stdout


def test_serve_names_a_bad_rules_file_and_a_port_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr("spendfuse_collector.logs.start_logging", lambda: None)
    (tmp_path / "rules.yaml").write_text("rules:\n  - {name: x, limt: {usd: 1}}")

    bad_rules = CliRunner().invoke(main, ["serve", "--port=0", f"--rules={tmp_path}/rules.yaml"])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        bad_port = CliRunner().invoke(main, ["serve", f"--port={taken.getsockname()[1]}"])

    assert (bad_rules.exit_code, bad_port.exit_code) == (1, 1)
    assert "rules.yaml:2" in bad_rules.stderr
    assert "--port" in bad_port.stderr
