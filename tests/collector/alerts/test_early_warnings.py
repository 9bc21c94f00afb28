import time

import pytest
from sqlalchemy import select

from spendfuse_collector.alerts import digests, early_warnings, jobs, trends
from spendfuse_collector.store.tables.alerts import account_hours
from tests.benchmarks import early_warnings as simulation
from tests.support.alerts import TENANT_DAILY, alerts_of, settled
from tests.support.spans import our_span

pytestmark = pytest.mark.usefixtures("unpaced")

HOUR = 3600
BUSY = ("steady", "daily cycle", "office hours", "nightly job")


def hourly_spans(hours, usd, **labels):
    now = time.time()
    return [our_span(usd, at=now - HOUR * ago, **labels) for ago in range(1, hours + 1)]


def judged(collector):
    collector.run(jobs.flush(collector.collector, 60))
    return settled(collector)


@pytest.mark.parametrize("kind", [*BUSY, "a few cents"])
def test_ordinary_traffic_raises_no_warning_in_a_month(kind):
    assert simulation.spike_figures(kind, 1)[0] == 0
    for window in ("day", "month"):
        assert simulation.forecast_figures(kind, 1, window)[1] == 0


@pytest.mark.parametrize("kind", ["steady", "daily cycle"])
def test_runaways_and_overruns_are_warned_of(kind):
    assert all(simulation.spike_figures(kind, 1)[1])
    [notice_hours] = simulation.forecast_figures(kind, 1, "month")[2]
    assert notice_hours > 48


def test_a_projection_follows_the_week():
    week = [10] * 5 * 24 + [1] * 2 * 24
    assert trends.project(week * 2, 24) == 240
    assert trends.project(week * 2 + week[: 5 * 24], 48) == 48
    assert trends.project([], 100) == 0


def test_a_spike_warns_once_of_the_account_that_has_it(alerting, slack, database_url):
    rule = "{name: watch, per: tenant, window: month, limit: {usd: 9000}, alert: {spike: 5x}}"
    collector = alerting(rule, database_url)
    for tenant, usual, now in (("wild", "1", "12"), ("calm", "9", "9"), ("tiny", "0.001", "0.09")):
        spike = our_span(now, tenant=tenant, stage="loop")
        collector.send(*hourly_spans(48, usual, tenant=tenant), spike)
    collector.send(our_span("500", tenant="new"))
    judged(collector)
    collector.send(our_span("12", tenant="wild"))

    assert [(row["kind"], row["key"]) for row in judged(collector)] == [("spike", "tenant=wild")]
    assert "$12.00 within" in slack.messages[0].text
    assert "`loop` $12.00" in slack.messages[0].text


def test_a_forecast_warns_once_of_the_account_that_will_run_out(alerting, slack, database_url):
    rule = "{name: daily, per: tenant, window: day, limit: {usd: 20}, alert: {forecast: true}}"
    collector = alerting(rule, database_url)
    for tenant, usd in (("fast", "1.1"), ("slow", "0.6")):
        collector.send(*hourly_spans(72, usd, tenant=tenant), our_span("0.3", tenant=tenant))
    judged(collector)
    collector.send(our_span("0.1", tenant="fast"))
    judged(collector)

    assert [row["key"] for row in alerts_of(collector, kind="forecast")] == ["tenant=fast"]
    assert "on course for $2" in slack.wait_for_text("will run out in about").text


def test_three_replicas_send_one_digest(alerting, slack, database_url):
    daily = f'daily: {{slack: {{webhook_url: "{slack.origin}/daily"}}, digest: "00:00"}}'
    later = f'later: {{slack: {{webhook_url: "{slack.origin}/later"}}, digest: "23:59"}}'
    receivers = f"{daily}\n  {later}"
    replicas = [alerting(TENANT_DAILY, database_url, receivers=receivers) for _ in range(3)]
    yesterday = time.time() - 86_400
    replicas[0].send(
        our_span("3", tenant="acme", at=yesterday),
        our_span("1.5", tenant="globex", at=yesterday),
        our_span("2", tenant="acme", at=yesterday - 86_400),
        our_span("7", tenant="acme"),
    )

    found = [replica.db_read(digests.due_digests, replica.collector.rules) for replica in replicas]
    for replica, due in zip(replicas, found, strict=True):
        replica.db_write(digests.record_digests, replica.collector.rules, due)

    assert len(settled(replicas[0])) == 1
    [digest] = slack.received("/daily")
    for part in (
        "$4.50 spent on",
        "The day before: $2.00",
        "`acme` $3.00\n`globex` $1.50",
        "`tenant-daily (tenant=acme)` $7.00 of $20.00",
    ):
        assert part in digest.text
    assert slack.messages == slack.received("/later") == []


def test_hours_too_old_to_matter_are_pruned(alerting, database_url):
    collector = alerting("{name: all, limit: {usd: 900}, alert: {spike: 5x}}", database_url)
    collector.send(our_span("1", at=time.time() - 29 * 86_400), our_span("2"))
    collector.db_write(early_warnings.prune_step)

    amounts = collector.db_read(lambda conn: conn.scalars(select(account_hours.c.amount)).all())
    assert amounts == [2 * 10**9]
