import asyncio
import base64
import logging
import time
from itertools import pairwise

import pytest
from sqlalchemy import select, update
from standardwebhooks.webhooks import Webhook

from spendfuse.rules.loader import parse_rules
from spendfuse_collector.alerts import delivery, jobs, posting
from spendfuse_collector.alerts.slack_messages import slack_message
from spendfuse_collector.alerts.trial import try_receivers
from spendfuse_collector.store.schema import declared_tables
from spendfuse_collector.store.tables.alerts import outbox
from tests.support.alerts import PUBLIC_URL, TENANT_DAILY, alerts_of, rules_text, settled
from tests.support.collector import wait_until
from tests.support.postgres import free_port
from tests.support.slack import WEBHOOK_PATH, WEBHOOK_SECRET_PART
from tests.support.spans import our_span

HOOK_SECRET = "whsec_" + base64.b64encode(b"a secret of twenty-four+").decode()


def webhook(url, name="billing", secret=HOOK_SECRET):
    return f'{name}: {{webhook: {{url: "{url}", secret: "{secret}"}}}}'


def test_passing_faults_are_retried(alerting, slack, database_url, unpaced):
    slack.fail(429, 500, "drop", retry_after="0")
    collector = alerting(TENANT_DAILY, database_url)
    collector.send(our_span("17", tenant="acme"))

    [row] = settled(collector)
    assert row["deliveries"] == [{"receiver": "ops", "state": "sent", "attempts": 4, "error": None}]
    assert len(slack.messages) == 1


def test_retry_after_is_honoured(alerting, slack, unpaced):
    slack.fail(429, retry_after="1")
    alerting(TENANT_DAILY).send(our_span("17", tenant="acme"))
    slack.wait_for(1)
    assert slack.attempts[1].at - slack.attempts[0].at >= 1


def test_replicas_keep_one_pace_between_them(alerting, slack, postgres_url):
    rules = ", ".join(f"{{name: r{n}, limit: {{usd: 1}}}}" for n in range(2))
    replicas = [alerting(rules, postgres_url) for _ in range(2)]
    replicas[0].send(our_span("1"))
    assert all(b.at - a.at >= 1 for a, b in pairwise(slack.wait_for(2)))


def test_a_final_error_is_given_up_visibly(alerting, slack, database_url, unpaced, caplog):
    slack.fail(404, body="no_service")
    collector = alerting(TENANT_DAILY, database_url)
    collector.send(our_span("17", tenant="acme"))
    [row] = settled(collector)
    collector.send(our_span("17", tenant="next"))

    assert row["deliveries"] == [
        {"receiver": "ops", "state": "failed", "attempts": 1, "error": "HTTP 404 (no_service)"}
    ]
    assert "gave up on 1 alert(s) for receiver ops: HTTP 404 (no_service)" in caplog.text
    assert "tenant=next" in slack.wait_for(1)[0].text


def test_what_fails_for_a_day_is_given_up(alerting, slack, database_url):
    slack.fail(429, retry_after="600")
    collector = alerting(TENANT_DAILY, database_url)
    collector.send(our_span("17", tenant="acme"))
    wait_until(lambda: alerts_of(collector)[0]["deliveries"][0]["attempts"])
    assert collector.db_write(delivery.abandon_old) == []

    collector.db_write(lambda conn: conn.execute(update(outbox).values(at=outbox.c.at - 86_401)))

    assert collector.db_write(delivery.abandon_old) == ["ops"]
    assert alerts_of(collector)[0]["deliveries"][0]["state"] == "failed"


def test_a_receiver_that_hangs_delays_no_other(alerting, slack, unpaced, monkeypatch):
    monkeypatch.setattr(posting, "TIMEOUT_SECONDS", 600)
    slack.fail("hang", path="/dead")
    collector = alerting(TENANT_DAILY, receivers=webhook(f"{slack.origin}/dead", "dead"))
    collector.send(our_span("17", tenant="acme"))
    slack.wait_until(lambda: any(post.path == "/dead" for post in slack.attempts))
    collector.send(our_span("17", tenant="globex"))

    slack.wait_for_text("tenant=globex")
    assert slack.received("/dead") == []


def test_a_webhook_gets_each_event_signed(alerting, slack, database_url, unpaced):
    slack.fail(503, path="/hook")
    rule = "{name: cap, per: tenant, window: day, limit: {usd: 20}, alert: {to: billing}}"
    collector = alerting(rule, database_url, receivers=webhook(f"{slack.origin}/hook"))
    collector.send(our_span("17.5", tenant="Müller", stage="agent"))
    slack.wait_for(1, "/hook")
    started = collector.admin.post("/v1/kills", json={"match": {"tenant": "Müller"}}).json()
    collector.admin.delete(f"/v1/kills/{started['id']}")

    posts = slack.wait_for(3, "/hook")
    crossing, killed, lifted = (Webhook(HOOK_SECRET).verify(p.raw, p.headers) for p in posts)
    expected = {
        "rule": "cap",
        "key": {"tenant": "Müller"},
        "percent": 80,
        "spent": "17.50",
        "limit": "20.00",
        "top": {"model": {"gpt-4o": "17.50"}, "stage": {"agent": "17.50"}},
        "url": f"{PUBLIC_URL}/budgets?q=M%C3%BCller",
    }
    assert crossing["type"] == "budget.threshold"
    assert {name: crossing["data"][name] for name in expected} == expected
    assert (killed["type"], killed["data"]["match"]) == ("kill.started", {"tenant": ["Müller"]})
    assert (lifted["type"], lifted["data"]["kill_id"]) == ("kill.lifted", started["id"])
    assert slack.attempts[0].headers["webhook-id"] == posts[0].headers["webhook-id"]
    assert len({post.headers["webhook-id"] for post in posts}) == 3
    assert all("reached" not in message.text for message in slack.messages)


def test_no_url_or_secret_reaches_a_log_a_reply_or_the_database(alerting, slack, unpaced, caplog):
    caplog.set_level(logging.DEBUG)
    slack.fail(500, 400, body=f"Cannot POST {WEBHOOK_PATH}")
    unreachable = f"http://127.0.0.1:{free_port()}/{WEBHOOK_SECRET_PART}"
    collector = alerting(TENANT_DAILY, receivers=webhook(unreachable))
    collector.send(our_span("17", tenant="acme"))

    def errors():
        found = [delivery["error"] for delivery in alerts_of(collector)[0]["deliveries"]]
        return found == ["network fault (ConnectError)", "HTTP 400"]

    def dump(conn):
        return [conn.execute(select(table)).all() for table in declared_tables().sorted_tables]

    wait_until(errors)
    seen = f"{caplog.text} {alerts_of(collector)} {collector.db_read(dump)}"
    assert "receiver billing is failing" in seen
    assert WEBHOOK_SECRET_PART not in seen
    assert HOOK_SECRET not in seen


def test_a_trial_names_what_is_wrong_with_each_receiver(slack, monkeypatch):
    monkeypatch.setenv("NOT_A_URL", "hooks.example/secret")
    slack.fail(301, path="/moved")
    receivers = [
        webhook(f"{slack.origin}/hook", "good"),
        webhook(f"{slack.origin}/moved", "moved"),
        webhook("${NO_SUCH_VARIABLE}", "unset"),
        webhook("${NOT_A_URL}", "mistyped"),
        webhook(f"{slack.origin}/hook", "unsignable", secret="abcde"),
    ]
    rules = parse_rules(rules_text("", slack, receivers="\n  ".join(receivers)), "budget.yaml")

    results = asyncio.run(try_receivers(rules))

    assert {result.receiver: result.error for result in results} == {
        "ops": None,
        "good": None,
        "moved": "HTTP 301 (error): redirects are not followed, so give the final URL",
        "unset": "the environment has no NO_SUCH_VARIABLE",
        "mistyped": "its URL is not a valid https:// or http:// URL",
        "unsignable": "its secret is not base64, as Standard Webhooks asks",
    }
    assert "This is a test" in slack.messages[0].text
    assert slack.received("/hook")[0].body["type"] == "receiver.test"


@pytest.mark.slow
def test_an_alert_outlives_a_429_a_500_and_a_kill_9_in_mid_send(alerting, slack, database_url):
    slack.fail(429, 500, "hang")
    collector = alerting(TENANT_DAILY, database_url, process=True)
    collector.send(our_span("17", tenant="acme"))
    slack.wait_until(lambda: len(slack.attempts) == 3)
    collector.kill()
    collector.start()
    restarted = time.monotonic()

    [message] = slack.wait_for(1)
    assert message.at - restarted < 15
    assert len(settled(collector)) == len(slack.messages) == 1
    assert WEBHOOK_SECRET_PART not in collector.output()


def test_an_alert_that_cannot_be_worded_jams_no_other(
    alerting, slack, unpaced, monkeypatch, caplog
):
    def fussy(alerts, *rest):
        assert alerts[0].event.rule != "broken"
        return slack_message(alerts, *rest)

    monkeypatch.setattr(delivery, "slack_message", fussy)
    monkeypatch.setattr(jobs, "_FAULT_PAUSE_SECONDS", 0.01)
    collector = alerting("{name: broken, limit: {usd: 1}}, {name: sound, limit: {usd: 1}}")
    collector.send(our_span("1"))

    assert "sound reached 100%" in slack.wait_for(1)[0].text
    [stuck] = alerts_of(collector, rule="broken")[0]["deliveries"]
    assert (stuck["state"], stuck["error"]) == ("pending", "the collector could not compose it")
    collector.stop()
    caplog.clear()
