"""Setting and raising one account's limit, by route and by command."""

import json
from decimal import Decimal

import pytest
from click.testing import CliRunner

from spendfuse_collector.cli.main import main
from tests.support.fleet import budget
from tests.support.spans import our_span

RULES = """
rules:
  - {name: daily, per: tenant, window: day, limit: {usd: 1, calls: 100}}
  - {name: request, per: run, limit: {usd: 1}}
"""


def test_a_set_limit_beats_the_rule_s_and_can_be_taken_away(start_collector, database_url):
    collector = start_collector(RULES, database_url)
    collector.send(our_span("1", tenant="a/b c"))
    key = {"tenant": "a/b c"}
    [row] = collector.admin.put("/v1/limits/daily", params=key, json={"usd": "250"}).json()["rows"]
    assert (row["limit"], row["spent"], row["exhausted"]) == ("250.00", "1.00", False)
    collector.restart()
    collector.send(our_span("1", tenant="a/b c"))
    assert budget(collector, "daily")["limit"] == 250
    assert budget(collector, "daily", "calls")["limit"] == 100
    collector.admin.delete("/v1/limits/daily", params=key).raise_for_status()
    assert budget(collector, "daily")["limit"] == 1


def test_a_long_label_names_the_account_that_its_calls_use(start_collector):
    collector, tenant = start_collector(RULES), "x" * 300
    collector.send(our_span("0.5", tenant=tenant))
    answer = collector.admin.put("/v1/limits/daily", params={"tenant": tenant}, json={"usd": 9})
    assert answer.json()["rows"][0]["spent"] == "0.50"


def test_a_raise_ends_with_its_window_and_a_set_limit_does_not(start_collector, borrower, clock):
    collector = start_collector(RULES)
    collector.admin.put("/v1/limits/daily?tenant=a", json={"usd": 2})
    collector.admin.post("/v1/limits/daily/raise?tenant=a", json={"usd": 5})
    assert borrower(collector, "a", ("daily", {"tenant": "a"})).ask(500) == [500]
    clock.offset_seconds += 86_400
    holder = borrower(collector, "b", ("daily", {"tenant": "a"}))
    assert (holder.ask(201), holder.ask(200)) == ([0], [200])


def test_mistakes_are_named_and_change_nothing(start_collector):
    collector = start_collector(RULES)
    for path, body, status, words in [
        ("dayly?tenant=a", {"usd": 5}, 404, "daily"),
        ("request", {"usd": 5}, 422, "rules file"),
        ("daily", {"usd": 5}, 422, "tenant=..."),
        ("daily?tenant=a&user=b", {"usd": 5}, 422, "tenant=..."),
        ("daily?tenant=a&tenant=b", {"usd": 5}, 422, "twice"),
        ("daily?tenant=a", {"tokens": 5}, 422, "`usd` or `calls`"),
        ("daily?tenant=a", {}, 422, "`usd` or `calls`"),
        ("daily?tenant=a", {"usd": "-5"}, 422, "negative"),
        ("daily?tenant=a", {"usd": None}, 422, "number"),
        ("daily?tenant=a", {"usd": "1e30"}, 422, "too large"),
    ]:
        response = collector.admin.put(f"/v1/limits/{path}", json=body)
        assert (response.status_code, words in response.text) == (status, True), response.text
    assert budget(collector, "daily") is None


@pytest.fixture
def collector(start_collector):
    return start_collector(RULES)


@pytest.fixture
def spendfuse(collector):
    return lambda *arguments: CliRunner().invoke(main, arguments, env=collector.cli_env)


def test_raise_and_budgets(collector, spendfuse):
    collector.send(our_span("1", tenant="acme"))
    assert "exhausted" in spendfuse("budgets", "acme").output
    assert "not what to add" in spendfuse("raise", "daily", "tenant=acme", "--usd", "0.5").output
    raised = spendfuse("raise", "daily", "tenant=acme", "--usd", "$50", "--reason", "launch")
    assert raised.output.startswith("Raised daily (tenant=acme) to $50.00 until ")
    assert "$50.00" in spendfuse("budgets").output
    assert json.loads(spendfuse("budgets", "--json").output) == (
        collector.read.get("/v1/budgets").json()
    )
    action = collector.admin.get("/v1/actions").json()["rows"][0]
    assert (action["action"], action["reason"], action["origin"][:3]) == ("raise", "launch", "cli")


def test_release_frees_only_the_accounts_named(collector, spendfuse, borrower):
    for tenant in "ab":
        borrower(collector, tenant, ("daily", {"tenant": tenant})).ask(kept=30, ceiling=30)
    assert spendfuse("release").exit_code == 2
    assert "by `user`" in spendfuse("release", "user=a").output
    assert "$0.30" in spendfuse("release", "daily", "tenant=a").output
    assert "No credit is stuck" in spendfuse("release", "tenant=a").output
    held = [budget(collector, "daily", tenant=tenant)["held"] for tenant in "ab"]
    assert held == [0, Decimal("0.3")]
