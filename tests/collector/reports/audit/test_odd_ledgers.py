"""The audit's route, on spans that no ordinary program sends."""

import random
import time

import pytest
from langchain_core.messages import HumanMessage, SystemMessage

from spendfuse.langchain.prompts import measure
from spendfuse.langchain.shapes import shape
from spendfuse.rules.loader import parse_rules
from spendfuse.wire.shape import History, Shape, pack
from spendfuse_collector.reports.audit.recent import Recent
from tests.support.provider import prose
from tests.support.spans import foreign_span, our_span


def audit(collector, **params):
    return collector.read.get("/v1/audit", params=params).raise_for_status().json()


def shaped_span(messages=(), facts=None, **span):
    text = shape(b"key", measure(list(messages) or [HumanMessage("hi")], {}), None, **(facts or {}))
    return our_span(attributes={"spendfuse.shape": text}, **span)


def test_an_empty_ledger_has_no_findings(start_collector):
    report = audit(start_collector())
    assert (report["findings"], report["calls"], report["usd"]) == ([], 0, "0.00")


def test_the_default_range_is_the_last_day_with_calls(start_collector, database_url):
    collector, days_ago = start_collector(None, database_url), lambda n: time.time() - n * 86_400
    collector.send(*(our_span(at=days_ago(days)) for days in (3, 3.9, 4.1)))

    assert audit(collector)["calls"] == 2
    assert audit(collector, since="7d")["calls"] == 3
    assert audit(collector, until="97h")["calls"] == 1


@pytest.mark.parametrize("params", [{"since": "soon"}, {"tennant": "acme"}])
def test_a_mistake_in_the_query_is_named(start_collector, params):
    response = start_collector().read.get("/v1/audit", params=params)

    assert response.status_code == 400
    assert any(word in response.json()["detail"] for word in ("soon", "tennant"))


def test_other_senders_spans_show_outliers_and_say_what_was_not_checked(start_collector):
    collector = start_collector()
    usual = [foreign_span() for _ in range(1_100)]
    collector.send(*usual, foreign_span(input_tokens=100_000), foreign_span(model="house-model"))
    report = audit(collector)

    assert [(found["kind"], found["usd"]) for found in report["findings"]] == [("outliers", "0.26")]
    assert (report["unshaped_calls"], report["unpriced_calls"]) == (1_102, 1)


def test_several_outliers_do_not_hide_each_other(start_collector):
    collector = start_collector()
    collector.send(*(our_span("0.01") for _ in range(17)), *(our_span(usd) for usd in "123"))

    [finding] = audit(collector)["findings"]
    assert (finding["usd"], finding["saving_usd"], finding["calls"]) == ("6.00", "5.85", 3)


def test_dear_runs_of_another_kind_are_not_outliers(start_collector):
    collector = start_collector()
    cheap = [our_span("0.001", stage="triage") for _ in range(100)]
    collector.send(*cheap, *(our_span("2", stage="report") for _ in range(3)))

    assert audit(collector)["findings"] == []


def test_a_prefix_sent_too_seldom_for_a_cache_is_not_a_finding(start_collector):
    collector, system = start_collector(), SystemMessage(prose(2_000))
    for tenant, gap_seconds in (("often", 60), ("seldom", 600)):
        start = time.time() - (40_000 if tenant == "often" else 20_000)
        for turn in range(5):
            messages = [system, HumanMessage(f"{tenant} {turn}")]
            collector.send(shaped_span(messages, tenant=tenant, at=start + turn * gap_seconds))

    assert [found["calls"] for found in audit(collector, tenant="often")["findings"]] == [4]
    assert audit(collector, tenant="seldom")["findings"] == []


@pytest.mark.parametrize("name", ["*", "no", "007", "a: b # [c]", "${HOME}", 'x"\ny', "日本"])
def test_a_suggested_rule_matches_its_own_service_and_no_other(start_collector, name):
    collector = start_collector()
    collector.send(shaped_span(facts={"tool_repeats": 5}, stage=name), service=name)
    [finding] = audit(collector)["findings"]
    [rule] = parse_rules(f"rules:\n{finding['rule']}", "audit").rules

    assert rule.applies({"service": finding["service"]})
    assert not rule.applies({"service": "another"})


def test_any_shape_that_a_sender_makes_up_gives_sane_findings(start_collector):
    collector, draw = start_collector(), random.Random(3)

    def numbers(count):
        return [draw.choice((0, 0, 1, 2, 3, 30, 5_000, 2**32 - 1)) for _ in range(count)]

    def made_up_span():
        history = History(*numbers(12)) if draw.random() < 0.7 else None
        flags = [draw.random() < 0.2 for _ in range(2)]
        made_up = Shape(
            *numbers(3), *flags, *numbers(7), history, tuple(numbers(draw.randrange(4)))
        )
        return our_span(
            draw.choice(("0", "0.01", None)),
            input_tokens=draw.choice((0, 1, 5_000)),
            output_tokens=draw.choice((0, 50)),
            run=str(draw.randrange(50)),
            stage=str(draw.randrange(300)),
            attributes={"spendfuse.shape": pack(made_up)},
        )

    collector.send(*(made_up_span() for _ in range(2_000)))
    findings = audit(collector)["findings"]

    assert len({finding["kind"] for finding in findings}) >= 5
    for finding in findings:
        assert 0 <= float(finding["saving_usd"]) <= float(finding["usd"]) <= 20


def test_memory_is_bounded_and_nothing_forgotten_is_lost_twice():
    forgotten = []
    recent = Recent(10, on_forget=forgotten.append)
    for number in range(1, 1_000):
        recent.put(number, number)
        recent.put(0, "kept in use")
        assert number - len(forgotten) <= 20
    assert "kept in use" not in forgotten

    recent.forget_all()
    assert sorted(forgotten, key=str) == sorted([*range(1, 1_000), "kept in use"], key=str)
