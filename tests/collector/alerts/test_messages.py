import json
from datetime import UTC, date, datetime, timedelta

import pytest

from spendfuse.rules.loader import parse_rules
from spendfuse_collector.alerts import events
from spendfuse_collector.alerts.context import Alert, Context
from spendfuse_collector.alerts.slack_messages import slack_message, without_superseded
from spendfuse_collector.alerts.webhook_events import webhook_event
from tests.support.slack import Post, broken_limits

NOW = datetime(2027, 3, 9, 2, 12, tzinfo=UTC)
DOLLAR = 10**9
RULES = parse_rules(
    """
timezone: Europe/Berlin
public_url: https://spend.example.com
rules:
  - {name: tenant-daily, per: tenant, window: day, limit: {usd: 20}}
  - {name: request, per: run, limit: {usd: 1}}
receivers:
  ops: {slack: {webhook_url: "${URL}", signing_secret: "${SECRET}", users: [U1]}}
""",
    "budget.yaml",
)


def account(text):
    return {
        "rule": "tenant-daily",
        "key": (("tenant", text),),
        "measure": "usd",
        "limit": 20 * DOLLAR,
        "spent": 16 * DOLLAR,
        "window_start": NOW - timedelta(hours=3, minutes=12),
        "resets_at": NOW + timedelta(hours=20, minutes=48),
    }


def every_event(text):
    """One of each kind, with the text wherever someone else's text can be."""
    tally = {
        "calls": 12,
        "since": NOW,
        "latest_labels": dict.fromkeys(("service", "stage", "model", "tenant", "user"), text),
        "latest_run_id": text,
        "tenants": {text: 9, "globex": 3},
    }
    kill = {"kill_id": "ab12", "match": {"tenant": (text,)}, "reason": text, "origin": text}
    return [
        events.ThresholdCrossed(**account(text), percent=80, action="block"),
        events.Forecast(
            **account(text), projected=60 * DOLLAR, runs_out_at=NOW + timedelta(0, 3000)
        ),
        events.Spike(**account(text), recent=9 * DOLLAR, usual=DOLLAR, span_seconds=720),
        events.CallsStopped(**tally, rule=text, cause="loop"),
        events.CallsStopped(**tally, rule="request", cause=text),
        events.LocalThresholdCrossed(**tally, rule="request", percent=80, measure=text),
        events.UnpricedModel(**tally, model=text, refused=False),
        events.KillStarted(**kill),
        events.KillLifted(**kill),
        events.LimitRaised(**account(text), previous_limit=18 * DOLLAR, reason=text, origin=text),
        events.CreditStuck(**account(text), holder=text, held=DOLLAR, silent_since=NOW),
        events.Digest(
            receiver="ops",
            day=date(2027, 3, 8),
            cost_nano_usd=90 * DOLLAR,
            previous_cost_nano_usd=70 * DOLLAR,
            month_cost_nano_usd=610 * DOLLAR,
            calls=5200,
            refused=14,
            unpriced=0,
            top={},
            fullest=[events.AccountEvent(**account(text))] * 5,
            alerts=3,
            undelivered=0,
        ),
        events.Trial(receiver="ops"),
    ]


def alert(event, text="gpt-4o"):
    top = {"model": [(text, 12 * DOLLAR)] * 3}
    return Alert("0" * 24, NOW, event, Context("usd", top, 4 * DOLLAR, NOW + timedelta(hours=1)))


def rendered(alerts):
    body = slack_message(alerts, RULES, "ops", NOW)
    return Post("", {}, json.dumps(body).encode(), 0)


def every_message(text):
    for event in every_event(text):
        for copies in (1, 5, 600):
            yield rendered([alert(event, text)] * copies)
    yield rendered([alert(event, text) for event in every_event(text)])


@pytest.mark.parametrize("text", ["<!channel>", "<@U1> <https://evil.example|click>", "`<!here>"])
def test_a_label_pings_and_links_no_one(text):
    for message in every_message(text):
        assert all(mark not in message.text for mark in ("<!", "<@", "<https://evil"))
        assert message.raw.count(b'"type": "mrkdwn"') == message.raw.count(b'"verbatim": true')
    assert "tenant=&lt;!channel&gt; reached 80%" in next(every_message("<!channel>")).text


@pytest.mark.parametrize("text", ["", "&" * 256, "😀" * 256, "x" * 256, "a\n*Spent*\u202e"])
def test_any_label_stays_within_slacks_limits_and_on_its_line(text):
    for message in every_message(text):
        assert broken_limits(message.body) == []
        assert "a\n*Spent*" not in message.text
        assert "\u202e" not in message.text


def test_times_are_in_the_zone_of_the_rules():
    text = rendered([alert(every_event("acme")[0])]).text
    assert "*Resets*\n00:00 CET (in 21 h)" in text
    assert "*Runs out*\nat about 04:12 CET (in 60 min)" in text


def test_thresholds_that_wait_together_are_told_as_the_highest():
    crossings = [
        alert(events.ThresholdCrossed(**account(tenant), percent=percent, action="block"))
        for tenant, percent in (("acme", 50), ("globex", 50), ("acme", 80), ("acme", 100))
    ]
    text = rendered(without_superseded(crossings)).text
    assert "tenant=acme reached 100%" in text
    assert "also passed 50%, 80%" in text
    assert "tenant=acme reached 80%" not in text
    assert "tenant=globex reached 50%" in text


def test_every_event_has_a_webhook_type_and_states_money_as_text():
    payloads = [webhook_event(alert(event), RULES) for event in every_event("acme")]
    assert len({payload["type"] for payload in payloads}) == 12
    assert "000000000" not in json.dumps(payloads)


@pytest.mark.parametrize(
    ("tenant", "offered"), [("acme", True), ("$(reboot)", False), ("*", False)]
)
def test_with_no_link_or_button_a_command_is_offered_if_it_is_safe_to_paste(tenant, offered):
    plain = parse_rules('receivers: {ops: {slack: {webhook_url: "${URL}"}}}', "budget.yaml")
    rules = plain.model_copy(update={"rules": RULES.rules})
    body = slack_message([alert(every_event(tenant)[0])], rules, "ops", NOW)
    assert ("`spendfuse kill tenant=" in json.dumps(body)) == offered
