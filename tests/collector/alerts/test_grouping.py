import re

import pytest

from spendfuse_collector.alerts import grouping, jobs
from spendfuse_collector.store.outbox import OutboxRow
from tests.support.alerts import TENANT_DAILY, settled
from tests.support.spans import our_span


def row(at, subject, topic="rule daily", **fields):
    return OutboxRow(f"{at:012.4f}{subject}", "ops", at, topic, subject, True)._replace(**fields)


def timeline(arrivals):
    """When each message goes, and with which alerts, at Slack's pace of one a second."""
    waiting, sent, messages, ready_at = list(arrivals), [], [], 0
    for tick in range(10_000):
        now = tick / 10
        pending = [alert for alert in waiting if alert.at <= now]
        if pending and now >= ready_at:
            recent = [alert for alert in sent if alert.tried_at > now - grouping.STORM_SECONDS]
            due_at, rows = grouping.next_message(pending, recent, now)
            if due_at <= now:
                messages.append((now, rows))
                sent += [alert._replace(tried_at=now) for alert in rows]
                waiting = waiting[len(rows) :]
                ready_at = now + 1
        if not waiting:
            return messages
    raise AssertionError("alerts were left unsent")


@pytest.mark.parametrize("seconds", [0, 1, 5, 20, 60])
@pytest.mark.parametrize("batch", [1, 3, 50, 100])
def test_500_tenants_crossing_within_a_minute_make_at_most_4_messages(seconds, batch):
    messages = timeline(row(n // batch * batch * seconds / 500, f"t{n}") for n in range(500))

    assert len(messages) <= 4
    assert messages[0][0] == 0
    assert all(at - alert.at <= 60.1 for at, rows in messages for alert in rows)


def test_calm_alerts_each_go_at_once():
    arrivals = [row(0, "a"), row(2, "a"), row(4, "b"), row(6, "a"), row(8, "c"), row(10, "d")]
    assert [at for at, _ in timeline(arrivals)] == [0, 2, 4, 6, 8, 10]


def test_a_storm_in_one_rule_holds_back_no_other():
    sent = [row(0, f"t{n}", tried_at=1) for n in range(50)]
    other = row(2.5, "all", topic="rule company")
    assert grouping.next_message([row(2, "t99"), other], sent, 2.5) == (2.5, [other])


def test_webhook_events_keep_their_order_by_subject_and_a_failing_one_jams_no_other():
    failing, behind_it, other = row(0, "a", attempts=3), row(1, "a"), row(2, "b")
    kill = row(3, "c", mutable=False)
    assert grouping.next_events([failing, behind_it, other, kill], 10) == [kill, other, failing]


@pytest.mark.usefixtures("unpaced")
def test_a_storm_of_500_tenants_is_all_told_in_few_messages(alerting, slack, database_url):
    collector = alerting(TENANT_DAILY, database_url)
    collector.send(our_span("17", tenant="first"))
    slack.wait_for(1)
    for batch in range(5):
        tenants = range(batch * 100, min(batch * 100 + 100, 499))
        collector.send(*(our_span(17 + n / 1000, tenant=f"t{n}") for n in tenants))
    collector.run(jobs.flush(collector.collector, 60))

    assert len(settled(collector)) == 500
    first, *summaries = slack.messages
    assert "tenant=first reached 80%" in first.text
    assert len(summaries) <= 3
    counts = [re.search(r"tenant-daily: (\d+) accounts reached 80%", m.text) for m in summaries]
    assert sum(int(count[1]) for count in counts) == 499
    assert "• tenant=t498: $17.50 of $20.00" in summaries[-1].text


@pytest.mark.slow
def test_a_storm_that_kills_500_tenants_makes_at_most_4_messages(alerting, slack, database_url):
    rule = "{name: cap, per: tenant, window: day, limit: {usd: 1}, action: kill}"
    replicas = [alerting(rule, database_url) for _ in range(2)]
    for batch in range(50):
        replicas[batch % 2].send(*(our_span("1", tenant=f"t{batch}-{n}") for n in range(10)))

    assert len(settled(replicas[0])) > 500
    assert len(slack.messages) <= 4
    assert "killed" in slack.messages[-1].text
