import json
import re

import pytest
from click.testing import CliRunner

from spendfuse.rules.loader import load_rules, parse_rules
from spendfuse_collector.cli import check, init, schema


@pytest.fixture
def run_check(tmp_path):
    def run(text):
        (path := tmp_path / "budget.yaml").write_text(text)
        return CliRunner().invoke(check.command, [str(path)])

    return run


def test_check_says_rules_back_and_names_an_unset_variable(run_check, monkeypatch):
    monkeypatch.delenv("TEST_SLACK_URL", raising=False)
    result = run_check(
        """\
timezone: Europe/Berlin
labels: {plan: plan}
receivers:
  ops: {slack: {webhook_url: "${TEST_SLACK_URL}"}}
  billing: {webhook: {url: "https://billing.example.com/hunter2", secret: hunter2}}
rules:
  - name: tenant-daily
    per: tenant
    window: Daily
    limit: {usd: 1.005, tokens: 50k}
    overrides: [{match: {plan: paid}, limit: {usd: 1.2k}}]
    alert: {to: ops, spike: 5x}
"""
    )
    assert result.exit_code == 0
    assert result.stdout.splitlines()[:5] == [
        "tenant-daily",
        "  Each tenant may use $1.005 and 50,000 tokens a day (Europe/Berlin).",
        "  Where plan is paid: $1,200.00.",
        "  At the limit, the call is refused, or its stream is cut.",
        "  Alerts ops at 80% and 100%; at 5 times the usual pace.",
    ]
    assert "TEST_SLACK_URL is not set" in result.stdout
    assert "hunter2" not in result.output


def test_check_fails_with_the_file_and_line_of_each_mistake(run_check):
    result = run_check("rules:\n  - name: a\n    limt: {usd: 1}\n    window: dayly\n")
    assert result.exit_code == 1
    assert "budget.yaml:3: unknown key `limt`: did you mean `limit`?" in result.stderr
    assert "budget.yaml:4: unknown window `dayly`" in result.stderr


def test_check_finds_a_model_that_the_price_list_lacks(run_check):
    result = run_check("prices:\n  chat: {like: gpt-4o}\n  typo: {like: gtp-4o}\n")
    assert result.exit_code == 1
    assert result.stderr.endswith("budget.yaml:3: no price is known for `gtp-4o`\n")


def test_the_starter_needs_no_collector_and_draws_no_note(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(init.command).exit_code == 0
    assert all(rule.is_local and rule.holds_money for rule in load_rules("budget.yaml").rules)
    result = CliRunner().invoke(check.command, ["budget.yaml"])
    assert result.exit_code == 0
    assert "Note" not in result.output


def test_the_starters_commented_rules_work_once_uncommented():
    rules = parse_rules(re.sub(r"^#(?! [A-Z])", "", init.STARTER, flags=re.MULTILINE))
    assert [rule.name for rule in rules.rules if not rule.is_local] == ["tenant-daily", "company"]
    assert list(rules.receivers) == ["ops"]


def test_init_never_overwrites(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("rules: []")
    result = CliRunner().invoke(init.command, [str(path)])
    assert result.exit_code == 1
    assert path.read_text() == "rules: []"


def test_schema_prints_json():
    assert "rules" in json.loads(CliRunner().invoke(schema.command).stdout)["properties"]


def test_check_reports_a_receiver_that_programs_can_do_without(run_check):
    text = "rules:\n  - name: a\n    limit: {usd: 1}\n    alert: {to: [ops]}\n"
    assert parse_rules(text).rules[0].alert.to == ("ops",)
    result = run_check(text)
    assert result.exit_code == 1
    assert ":4: unknown receiver `ops`: add it under `receivers`" in result.stderr
