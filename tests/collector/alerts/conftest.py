import pytest

from spendfuse_collector.alerts import delivery
from tests.support.alerts import rules_text


@pytest.fixture
def alerting(start_collector, slack, caplog):
    """Starts a collector whose receiver `ops` is the stand-in for Slack."""

    def start(rules, database_url=None, *, buttons="", receivers="", **options):
        text = rules_text(rules, slack, buttons, receivers)
        return start_collector(text, database_url, **options)

    yield start
    # Background jobs only log their faults.
    assert not [r for r in caplog.get_records("call") if r.exc_info and "alerts" in r.name]


@pytest.fixture
def unpaced(monkeypatch):
    """Spares a test the second between messages, and the waits between retries."""
    monkeypatch.setattr(delivery, "_SLACK_PACE_SECONDS", 0)
    monkeypatch.setattr(delivery, "_BACKOFF_SECONDS", (0.01,))
