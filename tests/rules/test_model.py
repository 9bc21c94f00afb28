import json
from datetime import time

import pytest

from spendfuse.rules.alerting import UnsetVariableError
from spendfuse.rules.loader import parse_rules
from spendfuse.rules.model import Rule, RuleSet, format_key

USD = 10**9


@pytest.fixture
def rules(every_key):
    return parse_rules(every_key)


@pytest.fixture
def named(rules):
    return {rule.name: rule for rule in rules.rules}


def test_the_wire_form_comes_back_equal_but_for_receivers(rules):
    text = json.dumps(rules.to_wire())
    received = RuleSet.from_wire(json.loads(text))
    assert received == rules.model_copy(update={"receivers": {}})
    assert json.dumps(received.to_wire()) == text
    assert "hunter2" not in text
    assert RuleSet.from_wire(RuleSet().to_wire()) == RuleSet()


def test_a_rule_takes_the_files_time_zone_unless_it_has_its_own(named):
    assert named["company"].timezone == "Europe/Berlin"
    assert named["tenant-daily"].timezone == "UTC"


def test_only_shared_rules_with_few_accounts_have_default_thresholds(named):
    assert {name: rule.alert.at for name, rule in named.items() if rule.alert.at} == {
        "tenant-daily": (50, 99.5, 100),
        "company": (80, 100),
    }


@pytest.mark.parametrize(
    ("labels", "usd"),
    [({"plan": "paid", "tenant": "acme"}, 100), ({"plan": "paid"}, 20), ({"plan": "free"}, 0.5)],
)
def test_the_first_matching_override_wins_and_keeps_the_other_measures(named, labels, usd):
    assert named["tenant-daily"].limits_for(labels) == {"usd": usd * USD, "tokens": 10**6}


def test_keys(named):
    labels = {"tenant": "acme", "session": "s1", "stage": "research"}
    assert named["chat"].key_for(labels) == (("tenant", "acme"), ("session", "s1"))
    assert named["request"].key_for(labels) == (("stage", "research"),)
    assert named["company"].key_for(labels) == ()
    assert format_key(named["pace"].key_for(labels)) == "tenant=acme, user=(none)"
    assert format_key(named["tenant-daily"].key_for({})) == "(none)"
    assert named["chat"].falls_back_to_run({"tenant": "acme"})
    assert not named["chat"].falls_back_to_run(labels)


def test_declared_metadata_keys_come_before_the_defaults(rules):
    keys = rules.label_keys()
    assert keys["tenant"] == ("org_id", "tenant", "tenant_id")
    assert keys["plan"] == ("plan", "tier")
    assert keys["session"] == ("session", "session_id", "thread_id")


def test_secrets_are_masked_and_resolved_on_use(rules, monkeypatch):
    assert "hunter2" not in f"{rules!r} {rules} {rules.receivers['billing'].webhook.url}"
    ops = rules.receivers["ops"]
    assert ops.digest == time(9)
    monkeypatch.setenv("TEST_SLACK_URL", "")
    with pytest.raises(UnsetVariableError, match="TEST_SLACK_URL"):
        ops.slack.webhook_url.reveal()
    monkeypatch.setenv("TEST_SLACK_URL", "http://127.0.0.1/hook\n")
    assert ops.slack.webhook_url.reveal() == "http://127.0.0.1/hook"


def test_a_rule_made_in_python_is_as_strict():
    assert Rule(name="x", per=["run"], limit={"usd": 0.5}).limit == {"usd": USD // 2}
    with pytest.raises(ValueError, match="`messages` needs `per: call`"):
        Rule(name="x", per=["run"], limit={"messages": 3})
