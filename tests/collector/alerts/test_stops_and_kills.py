from datetime import UTC, datetime

import pytest
from sqlalchemy import func, select, update

from spendfuse.rules.model import RuleSet
from spendfuse_collector.alerts.events import CreditStuck
from spendfuse_collector.alerts.notices import announce
from spendfuse_collector.alerts.tallies import summarise_due
from spendfuse_collector.control.kills import kill
from spendfuse_collector.store import alerts as store
from spendfuse_collector.store.tables import alerts as tables
from tests.support.alerts import PUBLIC_URL, TENANT_DAILY, alerts_of, refusal, settled
from tests.support.spans import our_span

pytestmark = pytest.mark.usefixtures("unpaced")

REQUEST = "{name: request, per: run, limit: {usd: 0.5, tool_repeats: 3}}"


def test_stops_alert_at_once_and_then_in_a_summary(alerting, slack, database_url):
    collector = alerting(REQUEST, database_url)
    collector.send(refusal("request", "loop", tenant="acme", stage="agent", run="r1"))
    [first] = slack.wait_for(1)
    for tenant in ("acme", "acme", "globex"):
        collector.send(*(refusal("request", "loop", tenant=tenant) for _ in range(10)))
    assert len(settled(collector)) == 1

    tallies = tables.alert_tallies
    ten_minutes_on = update(tallies).values(quiet_until=tallies.c.quiet_until - 601)
    collector.db_write(lambda conn: conn.execute(ten_minutes_on))
    for _ in range(2):
        collector.db_write(summarise_due, collector.collector.rules)

    assert len(settled(collector)) == 2
    for part in ("request stopped 1 call", "loop", "stage `agent`", f"{PUBLIC_URL}/runs/r1"):
        assert part in first.text
    assert "request stopped 30 more calls since" in slack.messages[1].text
    assert "`acme` 20 calls\n`globex` 10 calls" in slack.messages[1].text


def test_a_stop_names_its_tenant_and_that_tenants_own_limit(alerting):
    overrides = "[{match: {tenant: acme}, limit: {usd: 7}}]"
    collector = alerting(f"{{name: cap, per: run, limit: {{usd: 1}}, overrides: {overrides}}}")
    collector.send(*(refusal("cap", "exhausted", tenant="acme") for _ in range(2)))
    collector.send(*(refusal("cap", "too_large", tenant=name) for name in ("acme", "globex")))

    texts = {row["title"]: row["text"] for row in settled(collector)}
    assert texts["cap stopped 2 calls of tenant=acme"].endswith("Each run may use $7.00.")
    assert texts["cap stopped 2 calls"].endswith("Each run may use $1.00. Overrides apply.")


def test_a_kill_by_a_rule_says_why_once(alerting):
    collector = alerting("{name: cap, limit: {usd: 1}, action: kill, alert: {at: []}}")
    collector.send(our_span("1.00"))

    [row] = settled(collector)
    assert row["text"].endswith("resumes them. The rule cap is exhausted: $1.00 of $1.00 spent.")


def test_a_local_rule_alerts_on_the_highest_threshold_that_a_call_crossed(alerting):
    collector = alerting(REQUEST)
    crossed = ["50 usd request", "80 usd request", "nonsense", f"{'9' * 400} usd request"]
    collector.send(our_span(attributes={"spendfuse.crossed": crossed}))

    [row] = alerts_of(collector)
    assert row["title"] == "request reached 80% of its usd limit"


def test_a_trimmed_call_is_no_news(alerting):
    collector = alerting(REQUEST)
    collector.send(our_span(attributes={"spendfuse.rule": "history", "spendfuse.action": "trim"}))
    assert alerts_of(collector) == []


def test_each_unpriced_model_alerts_once_with_its_cure(alerting, slack, database_url):
    collector = alerting(REQUEST, database_url)
    for _ in range(3):
        collector.send(our_span(None, model="house"), refusal("request", "unpriced", model="new"))

    assert sorted(row["title"] for row in settled(collector)) == [
        "Calls to new are refused: it has no price",
        "No price is known for house",
    ]
    assert "prices: {house: {input:" in slack.wait_for_text("house").text


def test_a_kill_and_its_lifting_alert_but_its_refusals_do_not(alerting, slack, database_url):
    collector = alerting(TENANT_DAILY, database_url)
    body = {"match": {"tenant": "acme"}, "reason": "leaked key"}
    kill_id = collector.admin.post("/v1/kills", json=body).json()["id"]
    [killed] = slack.wait_for(1)
    collector.send(refusal(None, "killed", tenant="acme"))
    collector.admin.delete(f"/v1/kills/{kill_id}")

    assert [row["kind"] for row in settled(collector)] == ["kill", "resume"]
    for part in ("Killed: tenant=acme", "leaked key", f"spendfuse resume {kill_id}"):
        assert part in killed.text
    assert "Resumed: tenant=acme" in slack.messages[1].text


def test_a_rule_that_trips_a_kill_makes_one_message(alerting, slack, database_url):
    rule = "{name: cap, per: tenant, window: day, limit: {usd: 1}, action: kill}"
    collector = alerting(rule, database_url)
    collector.send(our_span("1", tenant="acme"))

    assert len(settled(collector)) == 2
    [message] = slack.messages
    assert "Killed: tenant=acme" in message.text
    assert "$1.00 of $1.00" in message.text


def test_a_kill_made_where_no_receiver_is_known_is_still_told(alerting, slack, database_url):
    collector = alerting(TENANT_DAILY, database_url)
    collector.db_write(kill, RuleSet(), {}, reason="", origin="cli")
    assert "Killed: everything" in slack.wait_for(1)[0].text


def test_stuck_credit_is_told_once(alerting, slack, database_url):
    collector = alerting(TENANT_DAILY, database_url)
    stuck = CreditStuck(
        rule="tenant-daily",
        key=(("tenant", "acme"),),
        measure="usd",
        limit=20 * 10**9,
        spent=10**9,
        holder="worker-7",
        held=3 * 10**9,
        silent_since=datetime.now(UTC),
    )
    for _ in range(2):
        collector.db_write(announce, collector.collector.rules, stuck)

    assert len(settled(collector)) == 1
    assert "$3.00 held by a lost process" in slack.messages[0].text
    assert "`spendfuse release tenant-daily tenant=acme`" in slack.messages[0].text


def test_pruning_removes_old_rows_and_never_repeats_an_alert(alerting, database_url):
    collector = alerting("{name: prepaid, per: tenant, limit: {usd: 20}}", database_url)
    collector.send(our_span("17", tenant="old"), refusal("other", "loop"))
    settled(collector)

    def age(conn):
        conn.execute(update(tables.alerts).values(at=tables.alerts.c.at - store.KEEP_SECONDS - 1))
        conn.execute(update(tables.alert_tallies).values(quiet_until=0))

    def count(conn, table):
        return conn.scalar(select(func.count()).select_from(table))

    collector.db_write(age)
    collector.send(our_span("17", tenant="new"))
    collector.db_write(store.prune_step)
    collector.send(our_span("1", tenant="old"))

    assert [row["key"] for row in alerts_of(collector)] == ["tenant=new"]
    assert collector.db_read(count, tables.outbox) == 1
    assert collector.db_read(count, tables.alert_tallies) == 0
