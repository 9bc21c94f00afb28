"""Rules and waits for tests of alerts."""

from datetime import UTC, datetime

from tests.support.collector import wait_until
from tests.support.spans import our_span

PUBLIC_URL = "https://spend.example.com"
TENANT_DAILY = "{name: tenant-daily, per: tenant, window: day, limit: {usd: 20}}"


def rules_text(rules, slack, buttons="", receivers=""):
    """In a zone where it is about noon, so that no day ends during a test."""
    return f"""
timezone: Etc/GMT{datetime.now(UTC).hour - 12:+d}
public_url: {PUBLIC_URL}
rules: [{rules}]
receivers:
  ops: {{slack: {{webhook_url: "{slack.webhook_url}", {buttons}}}}}
  {receivers}
"""


def refusal(rule, cause="exhausted", **labels):
    attributes = {"spendfuse.rule": rule, "spendfuse.action": "block", "spendfuse.cause": cause}
    return our_span(outcome="refused", attributes=attributes, **labels)


def alerts_of(collector, **params):
    """The oldest first."""
    response = collector.read.get("/v1/alerts", params={"limit": 1000, **params})
    assert response.status_code == 200, response.text
    return response.json()["rows"][::-1]


def settled(collector):
    """The alerts, once none of them is waiting to be delivered."""

    def none_pending():
        rows = alerts_of(collector)
        states = [delivery["state"] for row in rows for delivery in row["deliveries"]]
        return "pending" not in states and [rows]

    return wait_until(none_pending, what="the outbox to empty")[0]
