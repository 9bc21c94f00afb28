import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import event

from spendfuse_collector.alerts.thresholds import crossed_thresholds
from tests.support.alerts import PUBLIC_URL, TENANT_DAILY, alerts_of, refusal, settled
from tests.support.spans import our_span

pytestmark = pytest.mark.usefixtures("unpaced")


@pytest.mark.parametrize(
    ("before", "after", "exhausted", "crossed"),
    [
        (0, 499, False, ()),
        (499, 500, False, (50,)),
        (500, 501, False, ()),
        (0, 995, False, (50, 99.5)),
        (950, 950, True, (99.5, 100)),
        (0, 1500, True, (50, 99.5, 100, 150)),
        (990, 400, False, ()),
    ],
)
def test_a_change_crosses_the_thresholds_between_its_ends(before, after, exhausted, crossed):
    at = (50, 99.5, 100, 150)
    assert crossed_thresholds(at, 1000, before, after, False, exhausted) == crossed


def test_500_more_calls_after_the_crossing_make_no_more_messages(alerting, slack, database_url):
    team = "{name: team, window: day, limit: {usd: 20}, action: alert, alert: {at: [100%]}}"
    collector = alerting(team, database_url)
    collector.send(our_span("20.50"))
    for _ in range(10):
        collector.send(*(our_span() for _ in range(50)))
    collector.restart()
    collector.send(our_span())

    assert len(settled(collector)) == 1
    [message] = slack.messages
    assert "team reached 100% of its limit" in message.text
    assert "this rule only alerts" in message.text


def test_one_call_far_past_a_soft_limit_alerts_once_by_itself(alerting, slack, database_url):
    collector = alerting("{name: soft, limit: {usd: 0.001}, action: alert}", database_url)
    collector.send(our_span("0.0103"))
    [message] = slack.wait_for(1)
    collector.send(our_span("0.0103"))
    collector.send(our_span("0.0103"))

    assert len(settled(collector)) == len(slack.messages) == 1
    assert "$0.0103 of $0.001 spent" in message.text
    assert "also passed 80%" in message.text


def test_three_replicas_send_one_message_for_one_crossing(alerting, slack, database_url):
    replicas = [alerting(TENANT_DAILY, database_url) for _ in range(3)]
    spans = [our_span("1.80", tenant="acme") for _ in range(10)]

    def send_all(replica):
        for span in spans:
            replica.send(span, our_span("0.001", tenant="acme"), our_span(tenant="other"))

    with ThreadPoolExecutor() as pool:
        list(pool.map(send_all, replicas))

    assert [row["key"] for row in settled(replicas[0])] == ["tenant=acme"]
    [message] = slack.messages
    assert "tenant=acme reached 80% of tenant-daily" in message.text


def test_a_message_says_what_someone_on_call_needs(alerting, slack, database_url):
    collector = alerting(TENANT_DAILY, database_url)
    now = time.time()
    collector.send(
        our_span("5", tenant="other", model="o3", stage="elsewhere"),
        our_span("4", tenant="acme", model="gpt-4o-mini", stage="triage", at=now - 5),
        our_span("12", tenant="acme", stage="research", at=now - 1),
    )
    [message] = slack.wait_for(1)

    for part in (
        "tenant=acme reached 80% of tenant-daily",
        "$16.00 of $20.00",
        "*Pace*\n$96.00 an hour",
        "*Runs out*\nat about ",
        "*Resets*\n00:00",
        "*Top models*\n`gpt-4o` $12.00\n`gpt-4o-mini` $4.00",
        "*Top stages*\n`research` $12.00\n`triage` $4.00",
        "Nothing is stopped yet. At the limit, calls will be refused.",
        f"<{PUBLIC_URL}/budgets?q=acme|Kill>",
    ):
        assert part in message.text
    assert "elsewhere" not in message.text
    assert not message.buttons


def test_a_tenant_at_its_cap_gets_no_message_about_each_refusal(alerting, slack, database_url):
    collector = alerting(TENANT_DAILY, database_url)
    collector.send(our_span("19.50", tenant="acme"))
    slack.wait_for(1)
    for _ in range(5):
        collector.send(*(refusal("tenant-daily", tenant="acme") for _ in range(100)))

    assert [row["kind"] for row in settled(collector)] == ["threshold", "threshold"]
    assert "reached 100%" in slack.messages[1].text
    assert "Calls are being refused until 00:00" in slack.messages[1].text


def test_each_window_and_each_new_limit_alerts_afresh(alerting, database_url):
    collector = alerting(TENANT_DAILY, database_url)
    collector.send(our_span("17", tenant="acme", at=time.time() - 86_400))
    collector.send(our_span("17", tenant="acme"))
    collector.admin.put("/v1/limits/tenant-daily?tenant=acme", json={"usd": "21"})
    collector.send(our_span("0.01", tenant="acme"))
    collector.admin.put("/v1/limits/tenant-daily?tenant=acme", json={"usd": "40"})
    collector.send(our_span("16", tenant="acme"))

    texts = [row["text"] for row in alerts_of(collector)]
    assert len(texts) == 3
    assert "That window ended" in texts[0]
    assert texts[2].startswith("$33.01 of $40.00")


def test_an_account_found_above_a_threshold_alerts_at_its_next_call(alerting, database_url):
    collector = alerting(TENANT_DAILY, database_url)
    collector.send(our_span("9", tenant="acme"))
    collector.admin.put("/v1/limits/tenant-daily?tenant=acme", json={"usd": "10"})
    for _ in range(3):
        collector.send(our_span("0.01", tenant="acme"))

    assert [row["title"] for row in alerts_of(collector)] == [
        "tenant=acme reached 80% of tenant-daily"
    ]


def test_a_batch_that_crosses_nothing_runs_no_statement_of_alerts(start_collector):
    collector = start_collector(f"rules: [{TENANT_DAILY}]")
    collector.send(our_span("17", tenant="high"))
    collector.send(our_span(tenant="high"))
    statements = []
    engine = collector.db_write(lambda conn: conn.engine)
    event.listen(engine, "before_cursor_execute", lambda *args: statements.append(args[2]))

    collector.send(our_span(tenant="high"), our_span(tenant="low"))

    inserts = [sql for sql in statements if sql.startswith("INSERT")]
    assert inserts
    assert not [sql for sql in inserts if "alert" in sql or "outbox" in sql]


def test_alerts_are_listed_even_with_no_receiver(start_collector):
    collector = start_collector(f"rules: [{TENANT_DAILY}]")
    collector.send(our_span("20", tenant="acme"), our_span(None, model="house"))

    [row] = alerts_of(collector, rule="tenant-daily")
    assert (row["kind"], row["severity"], row["deliveries"]) == ("threshold", "critical", [])
    assert [row["title"] for row in alerts_of(collector, kind="unpriced")] == [
        "No price is known for house"
    ]
    assert collector.app.get("/v1/alerts").status_code == 403
