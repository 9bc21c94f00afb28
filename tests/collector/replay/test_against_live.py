"""A backtest's refusals, against those of a real client under the same rules."""

import json
from collections import Counter

import spendfuse
from tests.support.provider import Reply, prose

RULES = """
rules:
  - {name: long-replies, per: run, match: {tenant: long-replies}, limit: {usd: 0.10}}
  - {name: short-replies, per: tenant, match: {tenant: short-replies}, limit: {usd: 0.005}}
  - {name: own-limit, per: tenant, match: {tenant: own-limit}, limit: {usd: 0.0035}}
  - {name: long-prompts, per: tenant, match: {tenant: long-prompts}, limit: {tokens: 30k}}
  - {name: counted, per: session, match: {tenant: counted}, limit: {calls: 7}}
"""
# By tenant: the prompt, the reply's tokens, and the client's options.
TRAFFIC = {
    "long-replies": ("Hello", 1500, {}),
    "short-replies": ("Hello", 20, {}),
    "own-limit": ("Hello", 20, {"max_tokens": 20}),
    "long-prompts": (prose(3000), 50, {}),
    "counted": ("Hello", 20, {}),
}


def run_traffic(provider):
    """Each rule's refusals: the calls that raised, and that the provider never saw."""
    refused = Counter()
    for tenant, (prompt, tokens, options) in TRAFFIC.items():
        provider.always(Reply(tokens=tokens))
        llm = provider.chat(**options)
        with spendfuse.labels(tenant=tenant, session="s"), spendfuse.run():
            for _ in range(20):
                sent = len(provider.requests)
                try:
                    llm.invoke(prompt)
                except spendfuse.BudgetExceeded as stop:
                    refused[stop.rule] += len(provider.requests) == sent
    spendfuse.flush()
    return refused


def test_refusals_are_within_one_of_a_live_runs(
    guarded, start_collector, provider, spendfuse_at, tmp_path
):
    without_rules, with_rules = start_collector(""), start_collector(RULES)
    guarded(env=without_rules.env)
    assert not run_traffic(provider)
    guarded(env=with_rules.env)
    live = run_traffic(provider)
    assert all(3 < live[rule] < 20 for rule in TRAFFIC), live

    (path := tmp_path / "budget.yaml").write_text(RULES)
    for collector in (without_rules, with_rules):
        report = json.loads(spendfuse_at(collector, "backtest", path, "--json").stdout)
        replayed = {row["rule"]: row["refused"] for row in report["rows"]}
        assert report["calls"] == 100
        assert all(abs(replayed[rule] - live[rule]) <= 1 for rule in TRAFFIC), (replayed, live)
