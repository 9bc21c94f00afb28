import os
import re
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect

from tests.support.collector import wait_until
from tests.support.dashboard import RULES, kills_of
from tests.support.provider import Reply
from tests.support.spans import our_span

expect.set_options(timeout=60_000)

STREAMS_UNTIL_KILLED = """
import sys
import spendfuse
from langchain_openai import ChatOpenAI

spendfuse.SpendfuseInstrumentor().instrument()
model = ChatOpenAI(model="gpt-4o", base_url=sys.argv[1], api_key="test", max_tokens=16_000)
acme, globex = ({"metadata": {"tenant": name}} for name in ("acme", "globex"))
model.invoke("Hello", acme)
try:
    for _ in model.stream("Go on", acme):
        pass
except spendfuse.Killed as kill:
    print("killed:", kill.reason)
print("globex:", model.invoke("Hello", globex).text)
"""


@pytest.fixture
def collector(start_collector):
    collector = start_collector(RULES)
    now = time.time()
    collector.send(
        our_span("0.10", tenant="acme", run="run-1", stage="plan", input_tokens=100, at=now - 2),
        our_span("0.75", tenant="acme", run="run-1", stage="write", input_tokens=900, at=now - 1),
        our_span("0.05", tenant="globex", run="run-2", model="gpt-4o-mini"),
    )
    return collector


def drawn(tab):
    """The total of each series, as the charting library has it."""
    tab.wait_for_load_state()
    return tab.evaluate(
        """Object.fromEntries(Chart.getChart(document.querySelector("canvas")).data.datasets
            .map((series) => [series.label, series.data.reduce((sum, n) => sum + n)]))"""
    )


def confirm(tab, button):
    with tab.expect_navigation():
        tab.get_by_role("dialog").get_by_role("button", name=button, exact=True).click()


def test_sign_in_filter_and_open_a_run(collector, open_tab):
    tab = open_tab(collector, role=None)
    tab.goto("/?range=7d")
    tab.get_by_label("Token").fill("wrong")
    tab.keyboard.press("Enter")
    expect(tab.get_by_role("alert")).to_contain_text("not this collector's")
    tab.get_by_label("Token").fill(collector.tokens["read"])
    tab.keyboard.press("Enter")
    expect(tab.get_by_text("Last 7 days")).to_be_visible()
    assert drawn(tab) == pytest.approx({"gpt-4o": 0.85, "gpt-4o-mini": 0.05})

    tab.locator("summary", has_text="Filter").click()
    tab.get_by_label("Value").fill("acme")
    tab.get_by_role("button", name="Apply filter").click()
    tab.wait_for_url("/?range=7d&tenant=acme")
    tab.get_by_label("Stack by").select_option("stage")
    tab.wait_for_url(re.compile("by=stage"))
    assert drawn(tab) == pytest.approx({"write": 0.75, "plan": 0.10})

    tab.get_by_role("link", name="See the runs").click()
    expect(tab.get_by_role("link", name="run-1")).to_be_visible()
    expect(tab.get_by_role("link", name="run-2")).to_have_count(0)
    tab.get_by_role("link", name="run-1").click()
    tab.wait_for_url("/runs/run-1")
    assert drawn(tab) == {"write": 900, "plan": 100}


@pytest.mark.slow
def test_killing_a_tenant_stops_its_program(start_collector, provider, open_tab, tmp_path):
    collector = start_collector(RULES)
    endless = Reply(endless=True, chunk_tokens=1, chunk_seconds=0.05)
    provider.script(Reply(tokens=20), endless, Reply(text="served"))
    command = [sys.executable, "-c", STREAMS_UNTIL_KILLED, f"{provider.url}/v1"]
    env = os.environ | collector.env | {"SPENDFUSE_HOME": str(tmp_path)}
    program = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
    try:
        tab = open_tab(collector)
        wait_until(lambda: len(provider.requests) == 2 and collector.total()["calls"])
        tab.goto("/budgets")
        tab.get_by_role("link", name="Kill acme").click()
        tab.get_by_label("Reason").fill("runaway agent")
        assert kills_of(collector) == [] and program.poll() is None
        confirm(tab, "Kill")
        output, _ = program.communicate(timeout=60)
    finally:
        program.kill()
    assert output.splitlines() == ["killed: runaway agent", "globex: served"]
    provider.wait_until_idle()
    assert provider.requests[1].output_tokens < 16_000

    tab.get_by_role("link", name="Budgets").click()
    tab.get_by_role("link", name="Resume acme").click()
    confirm(tab, "Resume")
    assert kills_of(collector) == []
    expect(tab.get_by_role("region", name="Log")).to_contain_text("runaway agent")


@pytest.mark.slow
def test_a_limit_is_raised_by_keyboard_alone(collector, open_tab):
    tab = open_tab(collector)
    tab.goto("/budgets")
    tab.keyboard.press("/")
    tab.keyboard.type("acme\n")
    tab.wait_for_url("/budgets?q=acme")
    raise_link = tab.get_by_role("link", name="Raise tenant-credit for acme")
    wait_until(lambda: tab.keyboard.press("Tab") or raise_link.and_(tab.locator(":focus")).count())
    tab.keyboard.press("Enter")
    expect(tab.get_by_label("New limit")).to_be_focused()
    tab.keyboard.press("Escape")
    expect(raise_link).to_be_focused()
    tab.keyboard.press("Enter")
    expect(tab.get_by_label("New limit")).to_be_focused()
    tab.keyboard.press("ControlOrMeta+a")
    tab.keyboard.type("$1,200\n")
    expect(tab.get_by_role("main")).to_contain_text("$0.85 of $1,200.00")


@pytest.mark.slow
def test_everything_can_be_killed_without_scripts(collector, open_tab):
    tab = open_tab(collector, java_script_enabled=False)
    tab.goto("/")
    tab.get_by_role("link", name="Kill switch").click()
    tab.get_by_role("link", name="Stop everything").click()
    tab.get_by_role("button", name="Kill everything").click()
    tab.get_by_role("link", name="Overview").click()
    expect(tab.get_by_text("Every model call is stopped.")).to_be_visible()
    assert len(kills_of(collector)) == 1


@pytest.mark.slow
def test_labels_stay_text_and_fit_a_phone(start_collector, open_tab):
    markup = '"\'></script><i id="injected">*&tenant=x#' + "w" * 120
    collector = start_collector(RULES)
    labels = dict.fromkeys(("tenant", "stage", "model", "user", "plan"), markup)
    ordinary = [our_span("0.01", **labels) for _ in range(60)]
    collector.send(*ordinary, our_span(5, run="run-1", **labels), service=markup)
    tab = open_tab(collector, viewport={"width": 360, "height": 740}, color_scheme="dark")

    tab.goto("/runs/run-1")
    tab.get_by_role("link", name="Kill this tenant").click()
    tab.get_by_label("Reason").fill(markup)
    confirm(tab, "Kill")
    [kill] = kills_of(collector)
    assert list(kill["match"]) == ["tenant"] and "[*]&tenant=x#" in str(kill["match"])

    for path in ("/?by=tenant", "/budgets", "/runs", "/runs/run-1", "/findings", "/alerts"):
        tab.goto(path)
        expect(tab.locator("main > :not(.notice)").filter(has_text=markup).first).to_be_visible()
        assert tab.locator("#injected").count() == 0
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360, path


@pytest.mark.slow
def test_the_empty_overview_gives_way_to_the_first_call(start_collector, open_tab):
    collector = start_collector()
    tab = open_tab(collector)
    tab.goto("/")
    expect(tab.get_by_role("heading", name="Connect a program")).to_be_visible()
    collector.send(our_span())
    expect(tab.get_by_role("heading", name="Spend per hour")).to_be_visible()
