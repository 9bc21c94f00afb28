import json
import random
import time

from spendfuse.rules.loader import parse_rules
from spendfuse_collector.replay.suggest import Distribution
from tests.support.spans import our_span


def test_percentiles_are_at_most_a_hundredth_above_the_true_ones():
    chance, distribution = random.Random(3), Distribution()
    amounts = sorted(int(chance.lognormvariate(15, 2)) for _ in range(1000))
    for amount in amounts:
        distribution.add(amount)
    for percent in (50, 90, 99):
        true = amounts[percent * 10 - 1]
        assert true <= distribution.percentile(percent) <= true * 1.01


def test_suggested_rules_pass_ordinary_use_and_stop_the_runaway(
    start_collector, spendfuse_at, tmp_path
):
    collector = start_collector("timezone: Asia/Tokyo\nlabels: {tenant: org_id}")
    start = time.time() - 86_400
    ordinary = [
        our_span(at=start + n, run=f"r{n // 2}", session=f"s{n // 4}", tenant=f"t{n // 8}")
        for n in range(1000)
    ]
    runaway = [our_span(at=start + 2000 + n, run="loop", tenant="t0") for n in range(50)]
    collector.send(*ordinary, *runaway, *(our_span(at=start + n) for n in range(100)))

    text = spendfuse_at(collector, "suggest").stdout
    rules = parse_rules(text)
    assert (rules.timezone, rules.labels) == ("Asia/Tokyo", {"tenant": ("org_id",)})
    assert {rule.name: rule.limit for rule in rules.rules} == {
        "call-size": {"input_tokens": 4000, "output_tokens": 2000},
        "request": {"usd": 60_000_000, "calls": 5},
        "conversation": {"usd": 150_000_000},
        "tenant-daily": {"usd": 250_000_000},
    }
    assert "# 601 runs: p50 $0.03, p90 $0.03, p99 $0.03, max $0.75; 1 above the limit" in text

    (path := tmp_path / "suggested.yaml").write_text(text)
    rows = json.loads(spendfuse_at(collector, "backtest", path, "--json").stdout)["rows"]
    stopped = [row for row in rows if row["refused"] or row["cut"]]
    assert [(row["rule"], row["accounts"]) for row in stopped] == [("request", 1)]
    assert stopped[0]["top_accounts"][0]["key"] == {"run": "loop"}


def test_an_unpriced_model_makes_the_limits_tokens(start_collector, spendfuse_at):
    collector = start_collector("")
    collector.send(our_span(), our_span(None, model="house\nrules: []"))
    text = spendfuse_at(collector, "suggest").stdout
    assert "#   house" in text
    assert "too few to trust" in text
    assert [list(rule.limit) for rule in parse_rules(text).rules][1] == ["tokens", "calls"]


def test_an_empty_ledger_gives_no_file(start_collector, spendfuse_at):
    result = spendfuse_at(start_collector(""), "suggest")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "no calls" in result.stderr
