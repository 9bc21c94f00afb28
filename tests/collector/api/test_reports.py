import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.collector import ThreadCollector
from tests.support.spans import our_span

RULES = "{timezone: Asia/Kolkata, rules: [{name: company, limit: {usd: 10}}]}"


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with ThreadCollector(tmp_path_factory.mktemp("reports"), RULES) as collector:
        collector.send(
            our_span("0.000000001", tenant="acme", run="a/b"),
            our_span("2", tenant="acme", run="a/b", source="estimated"),
            our_span(outcome="refused", tenant="acme", run="a/b"),
            our_span(None, model='house "model"\n'),
        )
        yield collector


def test_spend_has_the_documented_rows(collector):
    assert collector.read.get("/v1/spend?by=tenant,model&since=1d&tenant=acme").json() == {
        "rows": [
            {
                "tenant": "acme",
                "model": "gpt-4o",
                "calls": 2,
                "refused": 1,
                "unpriced": 0,
                "input_tokens": 4000,
                "output_tokens": 2000,
                "usd": "2.000000001",
                "estimated_usd": "2.00",
            }
        ]
    }


def test_periods_are_in_the_rules_zone_and_a_missing_label_can_be_asked_for(collector):
    [row] = collector.spend(by="day,tenant", tenant="")

    assert row["day"].endswith("T00:00:00+05:30")
    assert (row["tenant"], row["unpriced"]) == (None, 1)
    assert collector.total(tenant=["acme", "(none)"])["calls"] == 3


def test_with_no_calls_there_is_still_a_total(collector):
    assert collector.total(until="2020-01-01")["usd"] == "0.00"
    assert collector.spend(by="tenant", tenant="nobody") == []


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("by=tenat", "did you mean `tenant`"),
        ("modle=x", "did you mean `model`"),
        ("by=hour,day", "one period"),
        ("since=soon", "not a time"),
        ("since=1d&until=2d", "is after"),
        ("by=a';--", "can't be a label"),
        ("tenant=%00", "NUL"),
    ],
)
def test_a_mistake_is_named(collector, query, words):
    answer = collector.read.get(f"/v1/spend?{query}")

    assert answer.status_code == 400
    assert words in answer.json()["detail"]


def test_runs_and_one_runs_calls(collector):
    dearest, _ = collector.read.get("/v1/runs").json()["rows"]
    run = collector.read.get(f"/v1/runs/{dearest['id']}").json()

    assert (run["id"], run["usd"], run["labels"]["tenant"]) == ("a/b", "2.000000001", "acme")
    assert [call["outcome"] for call in run["rows"]] == ["ok", "ok", "refused"]
    assert collector.read.get("/v1/runs/other").status_code == 404


def test_metrics_are_what_prometheus_parses(collector):
    families = text_string_to_metric_families(collector.read.get("/metrics").text)
    samples = {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}

    assert samples["spendfuse_cost_usd_total", "app", "gpt-4o", "openai"] == 2.000000001
    assert samples["spendfuse_unpriced_calls_total", "app", 'house "model"\n', "openai"] == 1
    assert samples["spendfuse_budget_limit", "", "company", "usd"] == 10
    assert samples["spendfuse_ingest_spans_total", "counted"] == 4
