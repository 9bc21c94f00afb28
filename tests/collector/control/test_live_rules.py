import json

import pytest

from spendfuse.rules.loader import parse_rules
from spendfuse_collector.control import jobs, live_rules
from spendfuse_collector.store.rule_sets import read_rule_sets
from tests.support.collector import wait_until
from tests.support.spans import our_span

RECEIVER = "receivers: {ops: {slack: {webhook_url: 'http://127.0.0.1:9/very-secret'}}}\n"


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(jobs, "CHECK_SECONDS", 0.05)


def rules(name, usd=100):
    return f"rules: [{{name: {name}, per: tenant, window: month, limit: {{usd: {usd}}}}}]\n"


def status(collector):
    return collector.read.get("/v1/rules").json()


def names(*collectors):
    return [rule["name"] for c in collectors for rule in status(c)["rules"].get("rules", ())]


def test_an_edit_reaches_programs_and_keeps_what_was_spent(start_collector, database_url, listen):
    collector = start_collector(rules("month"), database_url)
    listener = listen(collector.url)
    collector.send(our_span("3", tenant="acme"))

    collector.write_rules(rules("month", usd=50))

    wait_until(lambda: listener.guard.rules.rules[0].limit == {"usd": 50 * 10**9})
    [row] = collector.read.get("/v1/budgets").json()["rows"]
    assert (row["limit"], row["spent"]) == ("50.00", "3.00")


def test_a_bad_edit_keeps_the_old_rules_and_says_so(start_collector, caplog):
    collector = start_collector(rules("old"))
    for spoil, said in [
        (lambda: collector.write_rules(rules("new").replace("limit", "limt")), "budget.yaml:1"),
        (lambda: collector.write_rules(""), "the file is empty"),
        (collector.rules_path.unlink, "no such file"),
    ]:
        spoil()
        wait_until(lambda said=said: said in (status(collector)["problem"] or "").lower(), 20)
        assert names(collector) == ["old"]
    assert "the old ones stay" in caplog.text

    collector.write_rules(rules("new"))

    wait_until(lambda: names(collector) == ["new"] and not status(collector)["problem"])


def test_a_replica_with_no_file_uses_the_stored_rules_which_hold_no_secret(
    start_collector, database_url
):
    first = start_collector(rules("month") + RECEIVER, database_url)
    second = start_collector(None, database_url)

    assert names(second) == ["month"]
    assert (status(first)["receivers"], status(second)["receivers"]) == (["ops"], [])
    assert [rule.name for rule in second.db_read(live_rules.stored_rules).rules] == ["month"]
    stored = second.db_read(read_rule_sets)["serve"].rules
    for text in (json.dumps(stored), first.app.get("/v1/state").text, str(status(first))):
        assert "very-secret" not in text


def test_in_a_rolling_deploy_the_new_file_wins_and_an_old_replica_cannot_undo_it(
    start_collector, database_url
):
    old = start_collector(rules("old") + RECEIVER, database_url)
    new = start_collector(rules("new"), database_url)
    wait_until(lambda: names(old, new) == ["new", "new"])
    assert status(old)["receivers"] == ["ops"]

    old.restart()

    assert names(old, new) == ["new", "new"]
    assert [row["subject"] for row in new.read.get("/v1/actions").json()["rows"]] == ["new", "old"]


def test_going_back_to_an_earlier_file_takes_effect_at_the_restart(start_collector):
    collector = start_collector(rules("first"))
    for name in ("second", "first"):
        collector.stop()
        collector.write_rules(rules(name))
        collector.start()
        assert names(collector) == [name]


def test_a_rollback_takes_effect_once_the_last_new_replica_has_gone(start_collector, monkeypatch):
    for module in (jobs, live_rules):
        monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 0.05)
    old = start_collector(rules("old"))
    new = start_collector(rules("new"), old.database_url)
    wait_until(lambda: names(old) == ["new"])

    new.stop()
    monkeypatch.setattr(live_rules, "ABANDONED_SECONDS", 0.3)

    wait_until(lambda: names(old) == ["old"])


def test_a_run_on_the_same_database_takes_no_rules_from_a_running_collector(start_collector):
    collector = start_collector(rules("served"))

    collector.db_write(live_rules.offer, "run", parse_rules(rules("tried")), "start")
    collector.run(jobs.refresh(collector.collector))

    assert names(collector) == ["served"]
    assert collector.db_read(live_rules.stored_rules).rules[0].name == "served"
