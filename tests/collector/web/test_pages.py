import asyncio
import html
import re
import threading
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from spendfuse_collector.web import findings
from tests.support.collector import ThreadCollector, wait_until
from tests.support.dashboard import RULES, chart_of, kills_of, series_totals, text_of
from tests.support.spans import foreign_span, our_span

DAY = 86_400


def test_the_chart_adds_up_to_the_report_on_each_database(start_collector, database_url):
    collector = start_collector(RULES, database_url)
    now = time.time()
    collector.send(
        *(our_span(n, tenant=f"t{n}", plan="paid", at=now - n * DAY) for n in range(1, 9)),
        our_span(7.5, at=now - 5, run="run-1"),
        our_span(100, tenant="t1", at=now - 40 * DAY),
    )
    page = collector.read.get("/", params={"by": "tenant"})
    assert list(series_totals(page).items()) == [
        ("t8", "$8.00"),
        ("(none)", "$7.50"),
        ("t7", "$7.00"),
        ("t6", "$6.00"),
        ("t5", "$5.00"),
        ("t4", "$4.00"),
        ("All others", "$6.00"),
    ]
    assert len(chart_of(page)["ticks"]) == 30
    assert "Spend $43.50 Down 56% on the period before" in text_of(page)
    by_plan = collector.read.get("/", params={"by": "plan", "range": "90d", "tenant": "t1"})
    assert series_totals(by_plan) == {"(none)": "$100.00", "paid": "$1.00"}
    assert series_totals(collector.read.get("/?tenant=")) == {"gpt-4o": "$7.50"}
    for path in ("/budgets?q=t1", "/runs?plan=paid", "/runs/run-1", "/findings", "/alerts"):
        assert collector.read.get(path).status_code == 200


def test_any_label_that_a_sender_makes_up_can_be_stacked_by(start_collector):
    collector = start_collector()
    names = ("day", "range", "page", "cost centre", "équipe", 'a"b', "run")
    collector.export([foreign_span(**{name: "x"}) for name in (*names, "team")])
    offered = re.search('name="by">(.*?)</select>', collector.read.get("/").text, re.DOTALL)[1]
    labels = [html.unescape(label) for label in re.findall(">([^<]+)</option>", offered)]
    assert "team" in labels
    for label in labels:
        assert chart_of(collector.read.get("/", params={"by": label}))["series"], label


def test_a_filter_chooses_what_is_ranked(start_collector):
    collector = start_collector()
    collector.send(our_span(2, tenant="acme", user="u1", session="s1"), our_span(tenant="acme"))
    assert "Top users u1 $2.00" in text_of(collector.read.get("/?tenant=acme"))
    assert series_totals(collector.read.get("/?user=u1")) == {"s1": "$2.00"}
    assert series_totals(collector.read.get("/?user=u1&by=model")) == {"gpt-4o": "$2.00"}


def test_the_forecast_is_set_against_the_limit_as_it_was_raised(start_collector):
    collector = start_collector(RULES)
    collector.send(our_span(2))
    assert "$2.00 so far · limit $500" in text_of(collector.read.get("/"))
    assert collector.admin.post("/raise/company/usd", data={"limit": "1.5k"}).status_code == 303
    assert "$2.00 so far · limit $1,500" in text_of(collector.read.get("/"))


def test_days_are_those_of_the_rules_time_zone(start_collector):
    collector = start_collector("timezone: Asia/Kolkata")
    zone = ZoneInfo("Asia/Kolkata")
    midnight = datetime.now(zone).replace(hour=0, minute=0, second=0).timestamp() - 3 * DAY
    collector.send(our_span(1, at=midnight - 60), our_span(2, at=midnight + 60))
    day = datetime.fromtimestamp(midnight + 60, zone).date()
    chart = chart_of(collector.read.get("/", params={"from": day, "to": day}))
    assert chart["series"][0]["values"] == [2] + [0] * 23


def test_an_empty_ledger_says_how_to_connect_a_program(start_collector):
    collector = start_collector()
    assert f"export SPENDFUSE_URL={collector.url}" in text_of(collector.read.get("/"))
    assert "spendfuse init" in text_of(collector.read.get("/budgets"))
    assert "No runs here" in text_of(collector.read.get("/runs"))
    assert "No alerts" in text_of(collector.read.get("/alerts"))
    wait_until(lambda: "No calls to audit" in text_of(collector.read.get("/findings")))
    collector.send(our_span())
    assert "Last 24 hours" in text_of(collector.read.get("/"))


def test_a_cost_that_is_not_known_is_never_shown_as_nothing(start_collector):
    collector = start_collector()
    collector.send(our_span(None, model="house-model", run="run-1"))
    assert "1 call had no price" in text_of(collector.read.get("/"))
    assert "house-model Unpriced" in text_of(collector.read.get("/"))
    assert "Cost Unpriced" in text_of(collector.read.get("/runs/run-1"))


def test_runs_are_ranked_counted_and_paged(start_collector):
    collector = start_collector()
    cheap = [our_span("0.015") for _ in range(28)]
    collector.send(*cheap, our_span("0.07", run="a/b ?"), our_span(outcome="refused"))
    page = collector.read.get("/runs")
    chart = chart_of(page)
    assert dict(zip(chart["ticks"], chart["series"][0]["values"], strict=True)) == {
        "$0": 1,
        "<$0.02": 28,
        "<$0.05": 0,
        "<$0.10": 1,
    }
    assert "Runs 30" in text_of(page) and "Median < $0.02" in text_of(page)
    assert "99th percentile < $0.08" in text_of(page)
    assert page.text.count('href="/runs/') == 25
    assert collector.read.get("/runs?page=2").text.count('href="/runs/') == 5
    assert 'href="/runs/a%2Fb%20%3F"' in page.text
    assert "Cost $0.07" in text_of(collector.read.get("/runs/a%2Fb%20%3F"))


def test_a_long_run_is_paged_and_its_stages_cover_all_of_it(start_collector):
    collector = start_collector()
    start = time.time() - 300
    calls = [
        our_span("0.01", run="long", at=start + n, input_tokens=n, stage=f"stage-{n % 10}")
        for n in range(1, 251)
    ]
    collector.send(*calls)
    page = collector.read.get("/runs/long?page=2")
    assert chart_of(page)["totals"] == [str(n) for n in range(201, 251)]
    assert "stage-3 25 calls $0.25 10%" in text_of(page)


def test_a_slow_audit_does_not_hold_up_its_page(start_collector, monkeypatch):
    collector = start_collector()
    collector.send(*(our_span("0.01") for _ in range(60)), our_span(5, run="runaway"))
    may_finish, audit, started = threading.Event(), findings.audit, []

    async def slow_audit(*args):
        started.append(args)
        await asyncio.to_thread(may_finish.wait, 60)
        return await audit(*args)

    monkeypatch.setattr(findings, "audit", slow_audit)
    for _ in range(2):
        assert "Reading the calls" in text_of(collector.read.get("/findings"))
    may_finish.set()
    wait_until(lambda: 'href="/runs/runaway"' in collector.read.get("/findings").text)
    assert len(started) == 1


def test_a_database_outage_is_a_page_that_says_so(start_collector, restartable_postgres):
    collector = start_collector(RULES, restartable_postgres.create_database())
    restartable_postgres.stop()
    answer = collector.read.get("/")
    restartable_postgres.start()
    assert answer.status_code == 503
    assert "The database isn't answering" in text_of(answer)


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with ThreadCollector(tmp_path_factory.mktemp("collector"), RULES) as collector:
        collector.send(our_span("0.85", tenant="acme"), our_span("0.10", tenant="acme-labs"))
        yield collector


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/?by=tennant", 400, "tenant"),
        ("/?range=1y", 400, "range"),
        ("/?from=yesterday", 400, "2027-01-31"),
        ("/?from=0001-01-01&to=9999-12-31", 400, "must lie between"),
        ("/?from=2000-01-01&to=2199-01-01", 200, "Spend per month"),
        ("/?from=2020-01-05&to=2020-01-01", 200, "Jan 1, 2020 to Jan 5, 2020"),
        ("/?utm_source=mail", 200, "Spend $0.95"),
        ("/?tenant=nobody", 200, "No calls here"),
        ("/runs?page=0", 400, "Page"),
        ("/runs?page=" + "9" * 30, 400, "Page"),
        ("/runs/missing", 404, "No run has this id"),
        ("/budgets?q=%25", 200, "No account matches"),
        ("/budgets?q=ACME-L", 200, "$0.10 of $1.00"),
        ("/raise/tenant-credit/usd?tenant=nobody", 404, "No such account"),
        ("/resume/missing", 404, "no longer in force"),
    ],
)
def test_an_odd_address_gets_a_page_that_explains(collector, path, status, words):
    answer = collector.admin.get(path)
    assert answer.status_code == status
    assert words in text_of(answer)


@pytest.mark.parametrize(
    ("path", "form", "words"),
    [
        ("/kill", {}, "Say which"),
        ("/kill", {"label": "tenant", "value": " "}, "Say which tenant"),
        ("/kill", {"label": "tennant", "value": "acme"}, "tenant"),
        ("/kill?tenant=acme", {"duration": "soon"}, "not a duration"),
        ("/raise/tenant-credit/usd?tenant=acme", {"limit": "0,50"}, "ambiguous"),
        ("/raise/tenant-credit/usd?tenant=acme", {"limit": "0.5"}, "already has a limit of $1.00"),
    ],
)
def test_a_bad_form_changes_nothing_and_keeps_what_was_typed(collector, path, form, words):
    answer = collector.admin.post(path, data={**form, "reason": "ticket 41"})
    assert answer.status_code == 400
    assert words in text_of(answer)
    assert 'value="ticket 41"' in answer.text
    assert kills_of(collector) == []
    assert "$0.85 of $1.00" in text_of(collector.read.get("/budgets"))
