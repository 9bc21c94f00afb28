import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from spendfuse_collector.cli import progress
from spendfuse_collector.replay.backtest import Backtest
from tests.support.spans import our_span

# Noon in UTC, so that a few hours either way stay in the day.
NOON = time.time() // 86_400 * 86_400 - 3 * 86_400 + 43_200


@pytest.fixture
def backtest(spendfuse_at, tmp_path):
    def run(collector, rules, *options):
        (path := tmp_path / "new.yaml").write_text(rules)
        result = spendfuse_at(collector, "backtest", path, *options)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in options else result.stdout

    return run


def calls(count, start=NOON, **rest):
    """Calls of $0.015: 2,000 tokens in and 1,000 out."""
    return [our_span(at=start + 2 * n, **rest) for n in range(count)]


def test_each_rule_reports_what_it_would_have_done(start_collector, database_url, backtest):
    collector = start_collector("", database_url)
    collector.send(
        *calls(10, tenant="acme"),
        *calls(10, NOON + 86_400, tenant="acme"),
        *calls(2, tenant="small"),
    )
    rules = """
    rules:
      - {name: daily, per: tenant, window: day, limit: {usd: 0.10}}
      - {name: loops, per: run, limit: {tool_repeats: 3, calls: 5}}
      - {name: watch, action: alert, limit: {usd: 0.20}}
    """
    report = backtest(collector, rules, "--json")
    daily, loops, watch = report["rows"]
    assert (daily["rule"], daily["refused"], daily["saved_usd"]) == ("daily", 8, "0.12")
    assert daily["top_accounts"] == [{"key": {"tenant": "acme"}, "calls": 8}]
    assert (loops["refused"], loops["not_replayed"]) == (0, ["tool_repeats"])
    assert (watch["refused"], watch["alerts"]) == (0, 2)
    assert (report["calls"], report["usd"], report["usd_under_rules"]) == (22, "0.33", "0.21")

    text = backtest(collector, rules)
    assert "They cost $0.33; under these rules, $0.21." in text
    assert "tenant=acme" in text
    assert "loops: tool_repeats can't be replayed" in text
    assert backtest(collector, rules, "--json", "--since", int(NOON + 3600))["calls"] == 10


def test_shortened_and_downgraded_calls_save_the_difference(start_collector, backtest):
    collector = start_collector("")
    collector.send(*calls(4, NOON + 10, session="s"))
    for rule, count, saved in [
        ("per: call, limit: {output_tokens: 400}", {"cut": 4}, "0.024"),
        ("per: call, action: trim, limit: {input_tokens: 1k}", {"trimmed": 4}, "0.01"),
        (
            "per: session, action: downgrade, to: {gpt-4o: gpt-4o-mini}, limit: {usd: 0.03}",
            {"downgraded": 2},
            "0.0282",
        ),
        ("window: minute, action: wait, max_wait: 2m, limit: {calls: 3}", {"waited": 1}, "0.00"),
    ]:
        [row] = backtest(collector, f"rules: [{{name: a, {rule}}}]", "--json")["rows"]
        assert (row["refused"], row["saved_usd"]) == (0, saved)
        assert {kind: row[kind] for kind in count} == count


def test_calls_refused_at_the_time_are_tried_again_and_save_nothing(start_collector, backtest):
    collector = start_collector("")
    stop = {"spendfuse.rule": "old", "spendfuse.cause": "exhausted"}
    collector.send(*calls(2), *calls(3, NOON + 60, outcome="refused", attributes=stop))
    report = backtest(collector, "rules: [{name: a, limit: {calls: 3}}]", "--json")
    assert (report["rows"][0]["refused"], report["rows"][0]["saved_usd"]) == (2, "0.00")
    assert (report["let_through"], report["usd_under_rules"]) == (1, "0.045")


def test_a_ledger_of_several_pages_is_read_whole(start_collector, backtest):
    collector = start_collector("")
    collector.send(*calls(2100))
    report = backtest(collector, "require: {tenant: '*'}", "--json")
    assert [(row["rule"], row["refused"]) for row in report["rows"]] == [("require", 2100)]


def test_a_label_that_no_call_was_recorded_with_is_named(start_collector, backtest):
    collector = start_collector("")
    collector.send(*calls(2, tenant="acme"))
    rules = "rules: [{name: a, per: tenant, match: {plan: free}, limit: {usd: 0.01}}]"
    [note] = backtest(collector, rules, "--json")["notes"]
    assert "with the label plan" in note


def test_a_long_reading_is_announced_apart_from_the_result(
    start_collector, spendfuse_at, monkeypatch, tmp_path
):
    monkeypatch.setattr(progress, "_MANY_CALLS", 3)
    collector = start_collector("")
    collector.send(*calls(3))
    (path := tmp_path / "new.yaml").write_text("")
    for command in (["backtest", path], ["suggest"], ["audit", "--since", "30d"]):
        result = spendfuse_at(collector, *command, "--json")
        assert json.loads(result.stdout)["calls"] == 3
        assert result.stderr.startswith("Reading 3 calls")
    assert spendfuse_at(collector, "suggest", "--since", int(NOON + 1)).stderr == ""


def test_an_audit_does_not_wait_for_the_end_of_a_backtest(start_collector, monkeypatch):
    collector = start_collector("")
    collector.send(*calls(2))
    started, audited = threading.Event(), threading.Event()

    def refill(self, page):
        """Makes a ledger that has no end until the audit is done."""
        started.set()
        if not audited.is_set():
            page[:] = [SimpleNamespace(key=(0, *page[0].key[1:]))] * 1000

    monkeypatch.setattr(Backtest, "add", refill)
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(collector.admin.post, "/v1/backtest", json={"rules": {}})
        try:
            assert started.wait(60)
            assert collector.read.get("/v1/audit").json()["calls"] == 2
            assert not endless.done()
        finally:
            audited.set()
        assert endless.result().status_code == 200


def test_the_route_refuses_bad_input_and_the_app_token(start_collector):
    collector = start_collector("")
    assert collector.app.post("/v1/backtest", json={"rules": {}}).status_code == 403
    for body, said in [
        ({"rules": {"rules": [{"name": "a", "limt": {"usd": 1}}]}}, "did you mean `limit`?"),
        ({"rules": {"\ud800": 1}}, "unknown key"),
        ({"rules": {"require": {"\ud800": "\ud800"}, "timezone": "\ud800"}}, "time zone"),
        ({"rules": {}, "since": "\ud800"}, "detail"),
        ({"rules": {}, "since": "soon"}, "not a time"),
        ({"rules": {}, "since": "1d", "until": "2d"}, "before"),
    ]:
        headers = {"content-type": "application/json"}
        answer = collector.read.post("/v1/backtest", content=json.dumps(body), headers=headers)
        assert answer.status_code in (400, 422)
        assert said in answer.text
