"""Shared accounts, as spans charge them and rules change."""

import time
from datetime import UTC, datetime
from decimal import Decimal

from spendfuse_collector.budgets.jobs import forget_the_past
from tests.support.collector import wait_until
from tests.support.fleet import budget
from tests.support.spans import foreign_span, our_span

DAILY = "rules: [{name: daily, per: tenant, window: day, limit: {usd: 1}}]"
DAY = 86_400


def refusal(**labels):
    attributes = {"spendfuse.rule": "daily", "spendfuse.cause": "exhausted"}
    return our_span(outcome="refused", attributes=attributes, **labels)


def keys(collector, **params):
    return [row["key"] for row in collector.read.get("/v1/budgets", params=params).json()["rows"]]


def test_accounts_are_listed_fullest_first_and_paged(start_collector, database_url):
    collector = start_collector(DAILY, database_url)
    spans = [our_span("0.2", tenant="b_%"), our_span("0.5", tenant="Acme"), our_span("0.1")]
    collector.send(*spans)
    collector.send(*spans)
    first = collector.read.get("/v1/budgets").json()["rows"][0]
    resets_at = datetime.fromisoformat(first.pop("resets_at"))
    assert resets_at == datetime.fromtimestamp((time.time() // DAY + 1) * DAY, UTC)
    assert first == {
        "rule": "daily",
        "key": {"tenant": "Acme"},
        "measure": "usd",
        "limit": "1.00",
        "spent": "0.50",
        "held": "0.00",
        "action": "block",
        "exhausted": False,
    }
    assert keys(collector, offset=1) == [{"tenant": "b_%"}, {"tenant": ""}]
    assert keys(collector, limit=1) == keys(collector, q="cme") == [{"tenant": "Acme"}]
    assert keys(collector, q="%") == keys(collector, q="tenant=b") == [{"tenant": "b_%"}]
    assert collector.read.get("/v1/budgets?limit=1001").status_code == 422


def test_a_late_span_is_charged_to_its_own_window(start_collector):
    collector = start_collector(DAILY)
    collector.send(our_span("0.7", tenant="a", at=time.time() - DAY), our_span("0.1", tenant="a"))
    assert budget(collector, "daily")["spent"] == Decimal("0.1")


def test_a_call_is_charged_to_the_window_that_admitted_it(start_collector, borrower, clock):
    collector = start_collector(DAILY)
    clock.offset_seconds = -DAY
    holder = borrower(collector, "a", ("daily", {"tenant": "a"}))
    holder.ask(30)
    clock.offset_seconds = 0
    collector.send(our_span("0.3", tenant="a", attributes=holder.attributes))
    assert budget(collector, "daily") is None
    assert (holder.ask(30), holder.reply["ended"]) == ([], [0])


def test_a_day_follows_its_zone_through_daylight_saving(start_collector, clock):
    spring = datetime(2026, 3, 29, 12, tzinfo=UTC).timestamp()
    clock.offset_seconds = spring - time.time()
    collector = start_collector("timezone: Europe/Berlin\n" + DAILY)
    midnight = datetime(2026, 3, 28, 23, tzinfo=UTC).timestamp()
    moments = (midnight - 1, midnight, midnight + 23 * 3600 - 1, midnight + 23 * 3600)
    collector.send(*(our_span("0.1", tenant="a", at=at) for at in moments))
    row = budget(collector, "daily")
    assert row["spent"] == Decimal("0.2")
    assert datetime.fromisoformat(row["resets_at"]).timestamp() == midnight + 23 * 3600


def test_a_twin_is_taken_back(start_collector, database_url, borrower):
    collector = start_collector(DAILY, database_url)
    holder = borrower(collector, "a", ("daily", {"tenant": "a"}))
    holder.ask(2)
    ours = our_span("0.02", tenant="a", response_id="r", attributes=holder.attributes)
    collector.send(foreign_span(tenant="a", response_id="r", parent=ours))
    assert budget(collector, "daily")["spent"] == Decimal("0.015")
    collector.send(ours)
    holder.ask(spent=2, ceiling=2)
    row = budget(collector, "daily")
    assert (row["spent"], row["held"]) == (Decimal("0.02"), 0)


def test_exhaustion_takes_real_spend(start_collector, database_url, borrower):
    collector = start_collector(DAILY, database_url)

    def exhausted(tenant):
        return budget(collector, "daily", tenant=tenant)["exhausted"]

    collector.send(our_span("1", tenant="full"), our_span("0.96", tenant="near"))
    assert (exhausted("full"), exhausted("near")) == (True, False)
    collector.send(refusal(tenant="near"))
    assert exhausted("near")

    collector.send(our_span("0.1", tenant="one large prompt"), refusal(tenant="one large prompt"))
    collector.send(our_span("0.86", tenant="one large prompt"))
    assert not exhausted("one large prompt")

    borrower(collector, "a", ("daily", {"tenant": "lent"})).ask(99)
    collector.send(refusal(tenant="lent"))
    assert not exhausted("lent")


def test_tenants_never_share_a_session_and_a_call_without_one_has_no_account(start_collector):
    collector = start_collector("rules: [{name: chat, per: session, limit: {tokens: 9000}}]")
    collector.send(
        our_span(tenant="a", session="1"), our_span(tenant="b", session="1"), our_span(tenant="a")
    )
    assert sorted(key["tenant"] for key in keys(collector)) == ["a", "b"]
    assert budget(collector, "chat", "tokens")["spent"] == 3000


def test_a_rule_added_in_mid_window_starts_from_the_ledger(start_collector, database_url):
    collector = start_collector("rules: []", database_url)
    now = time.time()
    collector.send(
        our_span("0.1", tenant="a", plan="free", at=now - 0.002),
        our_span("0.2", tenant="a", plan="paid", at=now - 0.001),
        our_span("0.4", tenant="a", model="o3"),
        our_span("0.8", tenant="a", at=now - DAY),
    )
    rules = """
labels: {plan: plan}
rules:
  - name: daily
    per: tenant
    window: day
    match: {model: gpt-*}
    limit: {usd: 1}
    overrides: [{match: {plan: paid}, limit: {usd: 20}}]
  - {name: ever, limit: {usd: 5}}
"""
    collector.write_rules(rules)
    row = wait_until(lambda: budget(collector, "daily"))
    assert (row["spent"], row["limit"]) == (Decimal("0.3"), 20)
    assert budget(collector, "ever")["spent"] == Decimal("1.5")

    collector.write_rules(rules.replace("20", "30").replace("5", "6"))
    wait_until(lambda: budget(collector, "daily")["limit"] == 30)
    assert budget(collector, "daily")["spent"] == Decimal("0.3")
    row = budget(collector, "ever")
    assert (row["spent"], row["limit"]) == (Decimal("1.5"), 6)


def test_idle_sessions_are_forgotten_and_other_accounts_are_not(start_collector, database_url):
    collector = start_collector(
        "rules: [{name: chat, per: session, limit: {usd: 1}}, {name: ever, limit: {usd: 9}}]",
        database_url,
    )
    collector.send(
        our_span(session="idle", at=time.time() - 31 * DAY),
        our_span(session="resting", at=time.time() - 29 * DAY),
    )
    collector.db_write(forget_the_past, collector.collector.rules)
    assert [key["session"] for key in keys(collector, q="chat")] == ["resting"]
    assert budget(collector, "ever")["spent"] == Decimal("0.03")
