"""Spendfuse in one program with another project's instrumentor, both sending to the collector."""

import json
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest

from tests.support.environments import new_environment, run
from tests.support.peers import BASE, PEERS, exporting_to
from tests.support.programs import ROOT
from tests.support.provider import Reply

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(900)]

PROGRAM = Path(__file__).with_name("instrumented_twice.py")
OURS = "spendfuse:SpendfuseInstrumentor"
WAYS = ["invoke", "stream", "ainvoke", "astream", "graph"]
CAP_NANO_USD = 100_000_000


@pytest.fixture(scope="module", params=PEERS)
def peer(request, tmp_path_factory):
    packages, instrumentors, _ = PEERS[request.param]
    commands = new_environment(tmp_path_factory.mktemp("peer"), ROOT, *BASE, *packages)
    return commands / "python", instrumentors


@pytest.mark.parametrize("first", ["ours", "theirs"])
def test_caps_hold_and_each_call_is_counted_once(peer, first, provider, start_collector):
    python, theirs = peer
    collector = start_collector("rules: [{name: request, per: run, limit: {usd: 0.10}}]")
    provider.always(Reply(tokens=1500, chunk_tokens=100))
    order = [OURS, *theirs] if first == "ours" else [*theirs, OURS]

    done = run(python, PROGRAM, provider.url, *order, env=collector.env | exporting_to(collector))

    seen, bills = json.loads(done.stdout), Counter()
    for request in provider.requests:
        bills[request.body["messages"][0]["content"]] += provider.cost_nano_usd(request)
    assert seen["stopped"] == list(bills) == WAYS
    assert all(0.75 * CAP_NANO_USD <= bill <= CAP_NANO_USD for bill in bills.values()), bills
    assert seen["nano_usd"] == provider.bill_nano_usd
    their_spans = [n for scope, n in seen["spans_by_scope"].items() if scope != "spendfuse"]
    assert sum(their_spans) >= len(provider.requests)
    assert seen["open_spans"] == []
    assert done.stderr == ""
    ledger = {row["tenant"]: Decimal(row["usd"]).scaleb(9) for row in collector.spend(by="tenant")}
    assert ledger == bills
    assert collector.total()["calls"] == len(provider.requests)
