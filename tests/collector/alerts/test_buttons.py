import logging

import pytest

from tests.support.alerts import TENANT_DAILY, refusal, settled
from tests.support.slack import APP_TOKEN, SIGNING_SECRET, WEBHOOK_SECRET_PART
from tests.support.spans import our_span

pytestmark = pytest.mark.usefixtures("unpaced")

SIGNED = f"signing_secret: {SIGNING_SECRET}, users: [U0LISTED]"
ROUTE = "/v1/slack/actions"


@pytest.fixture
def alerted(alerting, slack):
    """A collector, and its message about a tenant at 80%."""

    def start(database_url=None, tenant="acme", buttons=SIGNED, **options):
        collector = alerting(TENANT_DAILY, database_url, buttons=buttons, **options)
        collector.send(our_span("17", tenant=tenant))
        return collector, slack.wait_for(1)[0]

    return start


def reply_to(collector, slack, request):
    before = len(slack.received("/response"))
    assert collector.anonymous.post(ROUTE, **request).status_code == 200
    return slack.wait_for(before + 1, "/response")[-1]


def press(collector, slack, message, label, **who):
    return reply_to(collector, slack, slack.signed(slack.press(message, label, **who)))


def kills(collector):
    return collector.admin.get("/v1/kills").json()["rows"]


def limit(collector):
    return collector.read.get("/v1/budgets").json()["rows"][0]["limit"]


def test_kill_and_resume_show_who_did_what(alerted, slack, database_url):
    collector, message = alerted(database_url)

    killed = press(collector, slack, message, "Kill")
    [kill] = kills(collector)
    assert (kill["match"], kill["origin"]) == ({"tenant": ["acme"]}, "slack (oncall, U0LISTED)")
    assert killed.body["replace_original"]
    assert "tenant=acme reached 80%" in killed.text
    assert "<@U0LISTED> killed `tenant=acme`" in killed.text
    assert [button["action_id"] for button in killed.buttons] == ["resume", "raise", "silence"]
    assert slack.wait_for_text("Killed: tenant=acme").button("Resume")

    resumed = press(collector, slack, killed, "Resume")
    assert kills(collector) == []
    assert "<@U0LISTED> killed" in resumed.text
    assert "<@U0LISTED> resumed `tenant=acme`" in resumed.text


def test_raise_adds_half_once_however_often_it_is_pressed(alerted, slack, database_url):
    collector, message = alerted(database_url)
    assert "From $20.00 to $30.00" in message.button("Raise")["confirm"]["text"]["text"]

    first, second = (press(collector, slack, message, "Raise") for _ in range(2))

    assert "raised `tenant-daily (tenant=acme)` to $30.00" in first.text
    assert second.body["response_type"] == "ephemeral"
    assert limit(collector) == "30.00"
    slack.wait_for_text("From $20.00 to $30.00 until 00:00")


def test_a_silence_holds_back_one_account_but_not_its_kill(alerted, slack, database_url):
    collector, message = alerted(database_url)
    assert "silenced" in press(collector, slack, message, "Silence").text
    collector.send(our_span("3", tenant="acme"))
    collector.send(our_span("20", tenant="globex"))
    collector.admin.post("/v1/kills", json={"match": {"tenant": "acme"}})

    states = [row["deliveries"][0]["state"] for row in settled(collector)]
    assert states == ["sent", "silenced", "sent", "sent"]


def test_a_whole_rule_can_be_silenced_through_the_api_and_heard_again(alerting, slack):
    collector = alerting(TENANT_DAILY)
    body = {"receiver": "ops", "rule": "tenant-daily", "for": "2h"}
    for wrong in ({"receiver": "opps"}, {"rule": "daily"}, {"key": {"user": "x"}}, {"for": "0s"}):
        assert collector.admin.post("/v1/silences", json=body | wrong).status_code == 422
    made = collector.admin.post("/v1/silences", json=body).json()
    assert collector.read.get("/v1/silences").json() == {"rows": [made]}
    collector.send(our_span("17", tenant="acme"), refusal("tenant-daily", "busy"))
    settled(collector)

    assert collector.admin.delete(f"/v1/silences/{made['id']}").status_code == 204
    assert collector.admin.delete(f"/v1/silences/{made['id']}").status_code == 404
    collector.send(our_span("17", tenant="globex"))
    settled(collector)
    assert ["globex" in message.text for message in slack.messages] == [True]


def test_a_forged_stale_repeated_or_unlisted_press_changes_nothing(alerted, slack, database_url):
    other = f'other: {{slack: {{webhook_url: "{slack.origin}/other", signing_secret: theirs, users: [U0OTHER]}}}}'  # noqa: E501
    collector, message = alerted(database_url, receivers=other)
    payload = slack.press(message, "Kill")
    genuine = slack.signed(payload)

    for request in (
        slack.signed(payload, secret="wrong"),
        slack.signed(payload, age_seconds=301),
        {"content": genuine["content"]},
        genuine | {"content": genuine["content"].replace("oncall", "other")},
        genuine | {"headers": genuine["headers"] | {"x-slack-request-timestamp": "soon"}},
        genuine | {"headers": genuine["headers"] | {"x-slack-request-timestamp": "9" * 400}},
        genuine | {"content": b"\xff"},
    ):
        assert collector.anonymous.post(ROUTE, **request).status_code == 401
    assert collector.anonymous.post(ROUTE, **slack.signed({"type": "other"})).status_code == 400
    for user in ("U0STRANGER", "U0OTHER"):
        assert "Nothing was changed" in press(collector, slack, message, "Kill", user=user).text
    signed_by_other_app = slack.signed(payload, secret="theirs")
    assert "Nothing was changed" in reply_to(collector, slack, signed_by_other_app).text
    assert kills(collector) == []

    reply_to(collector, slack, genuine)
    collector.admin.delete(f"/v1/kills/{kills(collector)[0]['id']}")
    assert "already been pressed" in reply_to(collector, slack, genuine).text
    assert kills(collector) == []


def test_killing_a_tenant_named_star_kills_no_other(alerted, slack):
    collector, message = alerted(tenant="*")
    press(collector, slack, message, "Kill")
    assert kills(collector)[0]["match"] == {"tenant": ["[*]"]}


def test_buttons_work_by_socket_mode(alerted, slack, caplog):
    caplog.set_level(logging.DEBUG, "spendfuse_collector")
    caplog.set_level(logging.DEBUG, "slack_sdk")
    collector, message = alerted(buttons=f"app_token: {APP_TOKEN}, users: [U0LISTED]")

    slack.send_by_socket({"type": "shortcut"})
    slack.send_by_socket(slack.press(message, "Kill", user="U0STRANGER"))
    assert kills(collector) == []
    slack.send_by_socket(slack.press(message, "Kill"))

    assert len(kills(collector)) == 1
    slack.wait_for_text("<@U0LISTED> killed", "/response")
    assert APP_TOKEN not in caplog.text
    assert WEBHOOK_SECRET_PART not in caplog.text


@pytest.mark.slow
def test_socket_mode_reconnects_and_closes_with_the_collector(alerted, slack):
    collector, message = alerted(buttons=f"app_token: {APP_TOKEN}, users: [U0LISTED]", process=True)
    [first] = slack.wait_until(lambda: list(slack.sockets))
    first.send('{"type": "disconnect", "reason": "refresh_requested"}')
    slack.wait_until(lambda: slack.sockets and first not in slack.sockets)

    slack.send_by_socket(slack.press(message, "Raise"))
    assert limit(collector) == "30.00"
    assert collector.stop() == 0
    slack.wait_until(lambda: not slack.sockets)
