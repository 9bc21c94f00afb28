import csv
import json

import pytest
from click.testing import CliRunner

from spendfuse_collector.cli.main import main
from tests.support.collector import ThreadCollector
from tests.support.postgres import free_port
from tests.support.spans import as_json, export_request, foreign_span, our_span

NASTY = ("=cmd|' /c calc'!A1", " @SUM(1)", "x;+1", "\x1b[2Jwiped\n", 'a,"b"')


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with ThreadCollector(tmp_path_factory.mktemp("report"), "timezone: Asia/Kolkata") as collector:
        collector.send(our_span("1200.5", tenant="acme"), our_span(None, model="house"))
        collector.send(*(our_span(tenant=text) for text in NASTY), service="nasty")
        yield collector


def report(*arguments, env=None):
    return CliRunner().invoke(main, ["report", *map(str, arguments)], env=env)


def test_the_table_has_a_total_and_owns_up_to_unpriced_calls(collector):
    printed = report("--by", "tenant", "--since", "7d", "service=app", env=collector.cli_env).stdout

    assert printed.splitlines()[:4] == [
        "Tenant  Calls  Unpriced  Input tokens  Output tokens       Cost",
        "acme        1         0         2,000          1,000  $1,200.50",
        "(none)      1         1         2,000          1,000      $0.00",
        "Total       2         1         4,000          2,000  $1,200.50",
    ]
    assert "Unpriced calls are not in the cost" in printed


def test_json_is_the_routes_with_or_without_a_collector(collector):
    expected = collector.read.get("/v1/spend?by=day,model").json()

    for env in (collector.cli_env, {"SPENDFUSE_HOME": str(collector.home)}):
        assert json.loads(report("--by=day", "--by=model", "--json", env=env).stdout) == expected


def test_labels_stay_text_in_a_terminal_and_a_spreadsheet(collector):
    arguments = ("--by", "tenant", "service=nasty")
    table = report(*arguments, env=collector.cli_env).stdout
    rows = csv.DictReader(report(*arguments, "--csv", env=collector.cli_env).stdout.splitlines())

    assert "\\x1b[2Jwiped\\n" in table
    assert {row["tenant"]: row["usd"] for row in rows} == dict.fromkeys(
        ["'=cmd|' /c calc'!A1", "' @SUM(1)", "x;'+1", "\\x1b[2Jwiped\\n", 'a,"b"'], "0.015"
    )


def test_missing_calls_are_said(monkeypatch):
    from spendfuse_collector.store.leases import Gaps

    monkeypatch.setattr("spendfuse_collector.api.spend.ledger_gaps", lambda *_: Gaps(1200, 1))

    result = report("--csv")

    assert "1,200" in result.stderr and "Lost processes" in result.stderr
    assert len(result.stdout.splitlines()) == 2


def test_a_file_of_spans_is_read_as_the_collector_would(tmp_path):
    call = foreign_span(model="house", attributes={"org": "acme"})
    lines = [
        json.dumps(as_json(export_request([made]))) for made in (call, call, foreign_span(at=0))
    ]
    (tmp_path / "spans.jsonl").write_text("\ufeff" + "\r\n".join([*lines, "", lines[0][:50]]))
    (tmp_path / "rules.yaml").write_text("{labels: {tenant: org}, prices: {house: {like: gpt-4o}}}")

    result = report(
        "--file",
        tmp_path / "spans.jsonl",
        "--rules",
        tmp_path / "rules.yaml",
        "--by=tenant",
        "--json",
    )

    [row] = json.loads(result.stdout)["rows"]
    assert (row["tenant"], row["calls"], row["usd"]) == ("acme", 1, "0.015")
    assert "line 5" in result.stderr and "clock" in result.stderr
    assert "holds no spans" in report("--file", tmp_path / "rules.yaml").stderr


def test_failures_say_what_to_do(collector):
    wrong = {"SPENDFUSE_URL": collector.url, "SPENDFUSE_READ_TOKEN": "wrong"}
    away = wrong | {"SPENDFUSE_URL": f"http://127.0.0.1:{free_port()}"}
    for result, words in (
        (report(env={"SPENDFUSE_URL": collector.url}), "set SPENDFUSE_READ_TOKEN"),
        (report(env=wrong), "refused the token"),
        (report(env=away), "can't reach the collector"),
        (report("--since", "7", env=collector.cli_env), "such as 7d"),
    ):
        assert result.exit_code == 1
        assert words in result.stderr
