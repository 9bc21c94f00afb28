"""The collector's side of the lease protocol, message by message."""

from decimal import Decimal

import pytest

from spendfuse_collector.budgets.jobs import find_stuck_credit
from spendfuse_collector.budgets.leasing import ledger_gaps
from spendfuse_collector.budgets.recalls import current_recalls
from tests.support.collector import wait_until
from tests.support.fleet import budget
from tests.support.spans import foreign_span, our_span

RULES = """
rules:
  - {name: company, limit: {usd: 1}}
  - {name: tenant, per: tenant, limit: {usd: 0.5}}
"""
COMPANY, ACME = ("company", {}), ("tenant", {"tenant": "acme"})


@pytest.fixture
def collector(start_collector, database_url):
    return start_collector(RULES, database_url)


def test_a_call_gets_all_its_accounts_or_none(collector, borrower):
    assert borrower(collector, "a", ACME).ask(40)[0] >= 40
    assert borrower(collector, "b", COMPANY, ACME).ask(20) == [0, 0]
    # Its place in acme's queue keeps nobody from the company's account.
    assert borrower(collector, "c", COMPANY).ask(100) == [100]


def test_the_oldest_waiter_goes_first_and_spare_credit_is_recalled(collector, borrower):
    first, older, younger = (borrower(collector, name, COMPANY) for name in "abc")
    first.ask(60)
    assert older.ask(70, age_seconds=100) == [0]
    assert collector.db_read(current_recalls) == (("a", 0, 1),)
    assert younger.ask(35) == [0]
    assert first.ask(spent=10, ceiling=10) == [10]
    assert collector.db_read(current_recalls) == ()
    assert younger.ask(35) == [0]
    assert older.ask(70, age_seconds=100) == [70]


def test_a_recall_wakes_its_own_process_alone(start_collector, borrower):
    collector = start_collector(RULES)

    def state(process):
        return collector.app.get("/v1/state", params={"process": process})

    before = state("bystander").headers["etag"]
    borrower(collector, "a", COMPANY).ask(60)
    borrower(collector, "b", COMPANY).ask(60)
    wait_until(lambda: state("a").json()["recalls"] == [["a", 0, 1]])
    assert state("bystander").headers["etag"] == before


def test_an_old_message_changes_nothing(collector, borrower):
    holder = borrower(collector, "a", COMPANY)
    holder.ask()
    old = holder.message
    holder.ask(50)
    held = budget(collector, "company")["held"]
    assert collector.app.post("/v1/leases", json=old).json()["grants"] == []
    assert budget(collector, "company")["held"] == held >= Decimal("0.5")


def test_headroom_is_a_small_share_of_what_is_free(collector, borrower):
    assert borrower(collector, "a", COMPANY).ask(20, headroom=1000) == [20 + 80 / 16]


def test_spend_that_no_lease_paid_for_recalls_credit(collector, borrower):
    borrower(collector, "a", COMPANY).ask(99)
    collector.send(foreign_span())
    assert collector.db_read(current_recalls) == (("a", 0, 1),)


def test_a_farewell_frees_all_but_what_is_kept_and_is_final(collector, borrower):
    holder = borrower(collector, "a", COMPANY)
    holder.ask(50)
    collector.send(our_span("0.2", attributes=holder.attributes))
    for _ in range(2):
        farewell = {"holder": "a", "kept": [[0, 50_000_000]]}
        assert collector.app.post("/v1/leases/farewell", json=farewell).status_code == 204
    assert holder.ask(10) == []
    row = budget(collector, "company")
    assert (row["spent"], row["held"]) == (Decimal("0.2"), Decimal("0.05"))


def test_a_silent_holder_s_credit_counts_as_spent_until_released(start_collector, borrower, clock):
    collector = start_collector(RULES)
    lost, live = (borrower(collector, name, COMPANY) for name in "ab")
    lost.ask(80)
    collector.send(our_span("0.1", attributes=lost.attributes))
    assert collector.admin.post("/v1/releases", json={}).json()["rows"] == []

    clock.offset_seconds += 3600
    assert live.ask(50) == [0]
    assert live.reply["grants"][0]["others_spent"] >= 800_000_000
    [stuck] = collector.db_read(find_stuck_credit, collector.collector.rules)
    assert (stuck.holder, collector.db_read(ledger_gaps).lost_processes) == ("a", 1)

    collector.admin.post("/v1/releases", json={"rule": "company", "reason": "host lost"})
    row = budget(collector, "company")
    assert (row["spent"], row["held"]) == (Decimal("0.1"), 0)
    assert live.ask(50)[0] >= 50
    assert (lost.ask(10), lost.reply["ended"]) == ([], [0])


def test_a_program_can_t_claim_a_limit_above_the_rules(start_collector, borrower):
    holder = borrower(start_collector(RULES), "a", COMPANY)
    assert holder.ask(150, limit=200) == [0]


def test_a_holder_that_was_taken_for_dead_is_heard_again(start_collector, borrower, clock):
    collector = start_collector(RULES)
    collector.app.post("/v1/leases/farewell", json={"holder": "a"})
    holder = borrower(collector, "a", COMPANY)
    assert holder.ask(10) == []
    clock.offset_seconds += 60
    assert holder.ask(10)[0] >= 10
