"""The lease protocol under loss, duplicates, reordering, crashes, forks and window ends."""

import copy

import pytest

from spendfuse.link.holder import Holder
from spendfuse.link.lease import Lease
from spendfuse_collector.budgets import granting, leasing
from spendfuse_collector.store import dialect
from spendfuse_collector.store.leases import LeaseRow
from tests.support.simulation import DeadlockError, OvershootError, Process, World


def check(seed):
    world = World(seed).run()
    assert world.outcomes["sent"] >= 10
    assert set(world.outcomes) <= {"sent", "exhausted", "too_large"}
    for budget in world.budgets:
        if budget.resets_at is None:
            billed = world.billed[budget.rule, budget.key, 0, budget.measure]
            assert billed <= budget.spent + budget.held <= budget.limit
    if not world.lost_disks:
        assert len(world.ledger) == world.outcomes["sent"]
        assert sum(budget.held for budget in world.budgets) <= world.kept


@pytest.mark.parametrize("seed", range(8))
def test_no_cap_is_passed_and_no_call_waits_for_ever(seed):
    check(seed)


@pytest.mark.slow
def test_the_same_over_many_seeds():
    for seed in range(8, 120):
        check(seed)


def test_a_cap_is_used_up_before_calls_are_refused():
    world = World(1, crashes=False).run()
    fullest = max((b.spent + b.held) / b.limit for b in world.budgets if b.rule == "tenant")
    assert fullest > 0.97


def refund_the_silent(monkeypatch):
    held = LeaseRow.held.fget
    forgiving = property(lambda row: 0 if row.is_silent(dialect.time.time()) else held(row))
    monkeypatch.setattr(LeaseRow, "held", forgiving)


def inherit_over_fork(monkeypatch):
    def fork(parent):
        child = Process(parent.world)
        for name, lease in parent.holder._leases.items():
            twin = copy.copy(lease)
            twin.holder, twin.number = child.holder, next(child.holder._numbers)
            child.holder._leases[name] = child.holder._by_number[twin.number] = twin

    monkeypatch.setattr(Process, "fork", fork)


def lower_only_after_the_reply(monkeypatch):
    real = Lease.report

    def report(lease, seq, now):
        ceiling, report = lease.ceiling, real(lease, seq, now)
        lease.ceiling = ceiling
        return report

    monkeypatch.setattr(Lease, "report", report)


def adopt_any_reply(monkeypatch):
    real = Holder.receive

    def receive(holder, reply):
        if reply.seq == holder.seq:
            real(holder, reply)
        for grant in reply.grants:
            lease = holder._by_number.get(grant.number)
            if lease and lease.name and not lease.retired:
                lease.adopt(grant, holder.now())

    monkeypatch.setattr(Holder, "receive", receive)


def answer_any_message(monkeypatch):
    real = leasing.hear_holder
    monkeypatch.setattr(leasing, "hear_holder", lambda *a, **k: real(*a, **k) or True)


def never_recall(monkeypatch):
    monkeypatch.setattr(granting, "recall_spare_credit", lambda rows, now: [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("break_a_step", "failure"),
    [
        (refund_the_silent, OvershootError),
        (inherit_over_fork, OvershootError),
        (lower_only_after_the_reply, OvershootError),
        (adopt_any_reply, OvershootError),
        (answer_any_message, OvershootError),
        (never_recall, DeadlockError),
    ],
)
def test_it_fails_when_a_step_is_broken(monkeypatch, break_a_step, failure):
    break_a_step(monkeypatch)
    with pytest.raises(failure):
        for seed in range(150):
            World(seed).run()
