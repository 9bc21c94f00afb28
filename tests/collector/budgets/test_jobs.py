"""Upkeep that a running collector does by itself: recounts and the alert of stuck credit."""

import asyncio
import time
from decimal import Decimal

from spendfuse.rules.loader import parse_rules
from spendfuse.rules.model import RuleSet
from spendfuse_collector.budgets import jobs, recounting
from spendfuse_collector.budgets.recounting import recount
from spendfuse_collector.control import live_rules
from tests.support.collector import wait_until
from tests.support.fleet import budget
from tests.support.spans import our_span

COMPANY = "rules: [{name: company, limit: {usd: 1}}]"
DAY = 86_400


def test_calls_that_arrive_while_a_new_rule_is_counted_are_added_later(
    start_collector, monkeypatch
):
    collector = start_collector("rules: []")
    collector.send(our_span("0.1"))
    meanwhile = [our_span("0.2")]

    async def recount_and_miss_a_call(*arguments):
        await recount(*arguments)
        if meanwhile:
            await asyncio.to_thread(collector.send, meanwhile.pop())

    monkeypatch.setattr(live_rules, "recount", recount_and_miss_a_call)
    collector.write_rules(COMPANY)
    wait_until(lambda: budget(collector, "company"))
    wait_until(lambda: budget(collector, "company")["spent"] == Decimal("0.3"))


def test_a_correction_counts_once_and_spares_what_was_charged_since(start_collector, database_url):
    collector = start_collector(COMPANY.replace("limit", "match: {tenant: a}, limit"), database_url)
    collector.send(our_span("0.1", tenant="a"), our_span("0.2", tenant="b"))
    [wider] = parse_rules(COMPANY, "rules").rules
    [page] = collector.db_read(recounting._corrections, wider)

    collector.send(our_span("0.4", tenant="a"))
    for _ in range(2):
        collector.db_write(recounting.write_corrections, page)

    assert budget(collector, "company")["spent"] == Decimal("0.7")


def test_a_window_that_cuts_a_day_of_the_ledger_takes_its_own_calls(start_collector, database_url):
    collector = start_collector("rules: []", database_url)
    now = time.time()
    ages = {"0.1": 30 * DAY + 60, "0.2": 30 * DAY - 600, "0.4": 3 * DAY, "0.8": 0}
    collector.send(*(our_span(usd, session="s", at=now - age) for usd, age in ages.items()))
    rules = parse_rules("rules: [{name: chat, per: session, limit: {usd: 9}}]", "rules")

    totals = collector.db_read(lambda conn: list(recounting._totals(conn, rules.rules[0])))

    assert [total.amount for total in totals] == [1_400_000_000]
    collector.run(recount(collector.collector.db, RuleSet(), rules))
    assert collector.db_read(recounting._corrections, rules.rules[0]) == []


def test_stuck_credit_is_announced(start_collector, borrower, clock, slack, monkeypatch):
    monkeypatch.setattr(jobs, "ROUND_SECONDS", 0.02)
    receivers = f"\nreceivers: {{ops: {{slack: {{webhook_url: '{slack.webhook_url}'}}}}}}"
    borrower(start_collector(COMPANY + receivers), "a", ("company", {})).ask(80)
    clock.offset_seconds += 60
    slack.wait_for_text("spendfuse release")
    time.sleep(0.2)
    assert len(slack.messages) == 1
