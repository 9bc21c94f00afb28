"""Alerts that start from a real LangChain client."""

import pytest

import spendfuse
from tests.support.alerts import rules_text, settled
from tests.support.collector import SPENDFUSE
from tests.support.programs import run_program

pytestmark = pytest.mark.slow

TWENTY_CALLS = """
import contextlib
from langchain_core.runnables import RunnableLambda
from tests.support.provider_clients import chat_model

model = chat_model({url!r}, "openai")

def answer(question):
    for _ in range(20):
        with contextlib.suppress(Exception):
            model.invoke(question)

RunnableLambda(answer).invoke("hello", {{"metadata": {{"tenant": "acme"}}}})
"""


def call(model, tenant, times):
    for _ in range(times):
        model.invoke("hello", {"metadata": {"tenant": tenant}})


def test_a_tenant_that_crosses_a_threshold_makes_exactly_one_message(
    alerting, slack, provider, guarded, database_url
):
    rule = "{name: cap, per: tenant, window: day, limit: {usd: 1}, alert: {at: [10%]}}"
    collector = alerting(rule, database_url)
    guarded(env=collector.env)
    call(provider.chat(), "acme", 20)
    call(provider.chat(), "globex", 2)
    spendfuse.flush()

    assert collector.total()["calls"] == 22
    assert len(settled(collector)) == 1
    [message] = slack.messages
    assert "tenant=acme reached 10% of cap" in message.text


def test_a_tenant_that_runs_into_its_cap_gets_one_alert_for_each_threshold(
    alerting, slack, provider, database_url
):
    rule = "{name: cap, per: tenant, window: day, limit: {usd: 0.10}}"
    collector = alerting(rule, database_url)
    assert run_program(TWENTY_CALLS.format(url=provider.url), collector.env).returncode == 0

    assert collector.total()["refused"] > 10
    assert [row["title"] for row in settled(collector)] in (
        ["tenant=acme reached 80% of cap", "tenant=acme reached 100% of cap"],
        ["tenant=acme reached 100% of cap"],
    )
    assert "Calls are being refused" in slack.messages[-1].text


def test_run_delivers_its_alerts_before_it_exits(slack, provider, tmp_path):
    rules = tmp_path / "budget.yaml"
    rules.write_text(rules_text("{name: request, per: run, limit: {usd: 0.10}}", slack))
    launcher = [*SPENDFUSE, "run", "--rules", rules, "--"]

    result = run_program(TWENTY_CALLS.format(url=provider.url), launcher=launcher)

    assert result.returncode == 0, result.stderr
    [message] = slack.messages
    assert "request stopped" in message.text
    assert "Each run may use $0.10" in message.text
