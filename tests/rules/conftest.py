import pytest

from spendfuse.rules.loader import parse_rules
from spendfuse.rules.problems import RulesError

EVERY_KEY = """\
timezone: Europe/Berlin
retention: 30d
public_url: https://spend.example.com/
require: {tenant: "*", plan: [free, paid]}
labels: {tenant: org_id, plan: [plan, tier]}
providers: {"https://gateway.example.com/groq": groq}
prices:
  prod-chat: {like: gpt-4o}
  house: {input: 0.20, output: 0.60, cache_read: 0.0000001, max_output_tokens: 8192}
receivers:
  ops:
    slack: {webhook_url: "${TEST_SLACK_URL}", signing_secret: hunter2, users: [U012AB3CD]}
    digest: 9:00
  billing:
    webhook: {url: "https://billing.example.com/hunter2", secret: "${TEST_HOOK_SECRET}"}
rules:
  - {name: reply, per: call, limit: {output_tokens: 4000, seconds: 1.5}}
  - {name: history, per: call, action: trim, limit: {messages: 40, retrieved_tokens: 2k}}
  - name: request
    per: [run, stage]
    match: {stage: research*}
    limit: {usd: 0.105, calls: 25, tool_repeats: 3, node_visits: 20, branches: 8}
  - {name: chat, per: session, limit: {usd: 2}, action: downgrade, to: {gpt-4o: gpt-4o-mini}}
  - {name: pace, per: user, window: minute, limit: {calls: 10}, action: wait, max_wait: 90s}
  - name: tenant-daily
    per: tenant
    window: day
    timezone: UTC
    limit: {usd: 0.50, tokens: 1M}
    overrides:
      - {match: {plan: paid, tenant: acme}, limit: {usd: 100}}
      - {match: {plan: paid}, limit: {usd: 20}}
    offline: allow
    alert: {at: [50%, 99.5%, 100%], to: [ops]}
  - name: company
    window: month
    action: kill
    limit: {usd: 5000}
    alert: {forecast: true, spike: 5x}
  - {name: quiet, limit: {usd: 9}, action: alert, alert: {at: []}}
"""


@pytest.fixture
def every_key():
    return EVERY_KEY


@pytest.fixture
def problems():
    """The (line, message) of each mistake in a text that must be rejected."""

    def read(text):
        with pytest.raises(RulesError) as caught:
            parse_rules(text, "budget.yaml")
        return caught.value.problems

    return read
