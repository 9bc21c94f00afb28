"""Shared rules as one program meets them, judged by the provider's bill."""

import asyncio
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

import spendfuse
from spendfuse.guard import guard as guard_module
from spendfuse.link import holder, lease, link
from tests.support.collector import wait_until
from tests.support.fleet import budget, ledger_usd, shift_collector_clock
from tests.support.provider import Reply
from tests.support.spans import foreign_span

TENANT = "rules: [{name: tenant, per: tenant, window: day, limit: {usd: 0.05}}]"


def call(model, **labels):
    """Its outcome: "ok", or the cause of the refusal."""
    try:
        model.invoke("hi", {"metadata": labels})
    except spendfuse.BudgetExceeded as stop:
        return stop.cause
    return "ok"


def at_once(count, model, **labels):
    with ThreadPoolExecutor(count) as pool:
        return Counter(pool.map(lambda _: call(model, **labels), range(count)))


def use_up(model, **labels):
    for _ in range(100):
        if call(model, **labels) != "ok":
            return
    pytest.fail("no call was refused")


@pytest.fixture
def model(provider):
    """Each call costs a little over $0.015."""
    return provider.chat(max_tokens=1500)


@pytest.fixture
def collector_clock(monkeypatch):
    """At the start of a minute."""
    clock = shift_collector_clock(monkeypatch)
    clock.offset_seconds = -time.time() % 60 + 0.1
    return clock


def test_parallel_calls_do_not_all_pass_one_session_cap(join, provider):
    collector = join("""
rules: [{name: chat, per: session, limit: {usd: 1}}]
prices: {gpt-4o: {input: 0, output: 200}}
""")
    provider.rates["gpt-4o"] = (0, 200_000, 0)
    provider.always(Reply(tokens=1500, delay_seconds=0.05))
    outcomes = at_once(10, provider.chat(max_tokens=1500), session="s")
    assert outcomes == {"ok": 3, "exhausted": 7}
    assert Decimal("0.9") <= provider.bill_usd <= 1
    spendfuse.flush()
    assert budget(collector, "chat")["spent"] == provider.bill_usd


async def test_twelve_requests_at_once_never_pass_prepaid_credit(join, provider, model):
    collector = join("rules: [{name: prepaid, per: tenant, limit: {usd: 0}}]")
    assert call(model, tenant="acme") != "ok"
    collector.admin.put("/v1/limits/prepaid?tenant=acme", json={"usd": "0.10"}).raise_for_status()
    provider.always(Reply(delay_seconds=0.05))
    config = {"metadata": {"tenant": "acme"}}
    results = await asyncio.gather(
        *(model.ainvoke("hi", config) for _ in range(12)), return_exceptions=True
    )
    assert sum(isinstance(result, spendfuse.BudgetExceeded) for result in results) == 6
    assert Decimal("0.09") <= provider.bill_usd <= Decimal("0.10")
    assert call(model, tenant="other") != "ok"

    collector.admin.put("/v1/limits/prepaid?tenant=acme", json={"usd": "0.20"})
    assert call(model, tenant="acme") == "ok"


def test_lowered_prepaid_credit_takes_back_what_was_lent(join, provider, model):
    collector = join("rules: [{name: prepaid, per: tenant, limit: {usd: 100}}]")
    assert call(model, tenant="acme") == "ok"
    collector.admin.put("/v1/limits/prepaid?tenant=acme", json={"usd": "0.016"})
    wait_until(lambda: budget(collector, "prepaid")["held"] == 0)
    assert call(model, tenant="acme") == "exhausted"


def test_a_tenant_that_upgrades_is_served_at_once_and_keeps_what_it_spent(join, provider, model):
    collector = join("""
labels: {plan: plan}
rules:
  - name: tenant
    per: tenant
    window: month
    limit: {usd: 0.05}
    overrides: [{match: {plan: paid}, limit: {usd: 20}}]
""")
    use_up(model, tenant="acme", plan="free")
    assert provider.bill_usd <= Decimal("0.05")
    assert call(model, tenant="acme", plan="paid") == "ok"
    spendfuse.flush()
    row = budget(collector, "tenant")
    assert (row["spent"], row["limit"], row["exhausted"]) == (provider.bill_usd, 20, False)
    # The credit that it was lent as a paying tenant is no use to it as a free one.
    assert call(model, tenant="acme", plan="free") == "exhausted"


def test_a_raise_is_usable_at_once(join, model):
    collector = join(TENANT)
    use_up(model, tenant="acme")
    spendfuse.flush()
    assert budget(collector, "tenant")["exhausted"]
    collector.admin.post("/v1/limits/tenant/raise?tenant=acme", json={"usd": 1}).raise_for_status()
    assert call(model, tenant="acme") == "ok"


def test_a_refusal_states_the_fleet_s_figures(join, model):
    collector = join(TENANT)
    collector.send(*(foreign_span(tenant="acme") for _ in range(4)))
    with pytest.raises(spendfuse.BudgetExceeded) as caught:
        model.invoke("hi", {"metadata": {"tenant": "acme"}})
    stop = caught.value
    assert (stop.rule, stop.limit, stop.spent) == ("tenant", Decimal("0.05"), Decimal("0.06"))
    assert stop.retry_at.timestamp() == (time.time() // 86_400 + 1) * 86_400


def test_a_tenant_that_waits_holds_up_no_other(join, provider, model):
    collector = join("""
rules:
  - {name: tenant, per: tenant, limit: {usd: 0.035}}
  - {name: company, limit: {usd: 0.08}}
""")
    go_on = threading.Event()
    provider.always(lambda request: go_on.wait(60) and Reply())
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(call, model, tenant="busy") for _ in range(3)]
        provider.wait_for_requests(2)
        wait_until(collector.guard.waiters)
        calls.append(pool.submit(call, model, tenant="other"))
        try:
            wait_until(lambda: len(provider.requests) == 3, 20)
        finally:
            go_on.set()
    assert calls[-1].result() == "ok"


def test_calls_without_an_output_limit_overlap_under_a_large_cap(join, provider):
    join("rules: [{name: company, limit: {usd: 2000}}]")
    both_arrived = threading.Barrier(2, timeout=30)
    provider.always(lambda request: (both_arrived.wait(), Reply())[1])
    assert at_once(2, provider.chat()) == {"ok": 2}


def test_a_paid_fallback_is_refused_once_the_cap_is_used_up(join, provider, model):
    join(TENANT + "\nprices: {free-model: {input: 0, output: 0}}")
    use_up(model, tenant="acme")
    provider.rates["free-model"] = (0, 0, 0)
    provider.always(Reply(status=500))
    bill = provider.bill_usd
    chain = provider.chat(model="free-model", max_tokens=10).with_fallbacks([model])
    with pytest.raises(Exception):  # noqa: B017 (LangChain raises the first model's error)
        chain.invoke("hi", {"metadata": {"tenant": "acme"}})
    assert provider.requests[-1].model == "free-model"
    assert provider.bill_usd == bill


def test_an_unlisted_model_is_refused_under_a_shared_dollar_cap(join, provider):
    join(TENANT)
    assert call(provider.chat(model="house-model-9"), tenant="acme") == "unpriced"
    assert not provider.requests


def test_the_first_call_of_a_new_window_is_admitted(join, provider, model, collector_clock):
    join("rules: [{name: burst, window: minute, limit: {calls: 2}}]")
    assert [call(model) for _ in range(4)] == ["ok", "ok", "exhausted", "exhausted"]
    collector_clock.offset_seconds += 60
    assert [call(model) for _ in range(3)] == ["ok", "ok", "exhausted"]


def test_wait_holds_a_call_until_the_next_window(join, provider, model, collector_clock):
    collector = join(
        "rules: [{name: pace, window: minute, limit: {calls: 1}, action: wait, max_wait: 5m}]"
    )
    assert call(model) == "ok"
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(call, model)
        wait_until(lambda: any(waiter.answered for waiter in collector.guard.waiters()))
        assert len(provider.requests) == 1
        collector_clock.offset_seconds += 60
        assert waiting.result() == "ok"


def test_downgrade_follows_what_others_have_spent(join, provider, model, monkeypatch):
    collector = join("""
rules:
  - {name: chat, per: session, limit: {usd: 0.04}, action: downgrade, to: {gpt-4o: gpt-4o-mini}}
""")
    for _ in range(4):
        assert call(model, session="own") == "ok"
    assert [request.model for request in provider.requests] == ["gpt-4o"] * 3 + ["gpt-4o-mini"]

    assert call(model, session="shared") == "ok"
    collector.send(foreign_span(session="shared"), foreign_span(session="shared"))
    monkeypatch.setattr(lease, "NEAR_CALLS", 1)
    monkeypatch.setattr(lease, "STALE_SECONDS", 0.2)
    wait_until(lambda: time.monotonic() - provider.requests[-1].started_at > 0.3)
    assert call(model, session="shared") == "ok"
    assert provider.requests[-1].model == "gpt-4o-mini"
    spendfuse.flush()
    assert budget(collector, "chat", session="own")["held"] == 0


def test_near_its_limit_a_downgrade_is_decided_on_new_figures(join, provider, model):
    collector = join("""
rules:
  - {name: chat, per: session, limit: {usd: 0.04}, action: downgrade, to: {gpt-4o: gpt-4o-mini}}
""")
    assert call(model, session="shared") == "ok"
    collector.send(foreign_span(session="shared"), foreign_span(session="shared"))
    assert call(model, session="shared") == "ok"
    assert [request.model for request in provider.requests] == ["gpt-4o", "gpt-4o-mini"]


def test_a_kill_rule_stops_its_tenant_once_exhausted(join, model):
    join("rules: [{name: fuse, per: tenant, limit: {usd: 0.05}, action: kill}]")
    use_up(model, tenant="acme")
    wait_until(lambda: call(model, tenant="acme") == "killed")
    assert call(model, tenant="other") == "ok"


def test_an_edited_limit_keeps_what_was_spent(join, provider, model):
    collector = join(TENANT)
    use_up(model, tenant="acme")
    collector.write_rules(TENANT.replace("0.05", "0.08"))
    wait_until(lambda: call(model, tenant="acme") == "ok")
    use_up(model, tenant="acme")
    assert Decimal("0.075") <= provider.bill_usd <= Decimal("0.08")


def test_an_unknown_outcome_stays_held_until_released(join, provider):
    collector = join("rules: [{name: company, limit: {usd: 0.11}}]")
    provider.script(Reply(drop=True))
    model = provider.chat(max_tokens=10_000)
    with pytest.raises(Exception, match="onnection"):
        model.invoke("hi")
    spendfuse.flush()
    released = wait_until(lambda: collector.admin.post("/v1/releases", json={}).json()["rows"])
    assert Decimal(released[0]["released"]) + ledger_usd(collector) >= Decimal("0.10")
    assert call(model) == "ok"


def test_offline_block_uses_the_credit_in_hand_and_then_refuses(join, provider, model, monkeypatch):
    monkeypatch.setattr(guard_module, "OFFLINE_SECONDS", 0.3)
    collector = join("rules: [{name: company, limit: {usd: 100}}]")
    assert call(model) == "ok"
    row = budget(collector, "company")
    collector.stop()
    use_up(model)
    assert call(model) == "offline"
    assert provider.bill_usd < 4 * (row["spent"] + row["held"])
    collector.start()
    wait_until(lambda: call(model) == "ok")
    assert spendfuse.flush()
    assert ledger_usd(collector) == provider.bill_usd


def test_a_call_waits_out_a_short_restart(join, model):
    collector = join(TENANT)
    assert call(model, tenant="first") == "ok"
    collector.stop()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(call, model, tenant="second")
        wait_until(collector.guard.fleet.unreachable_seconds)
        collector.start()
        assert waiting.result() == "ok"


def test_offline_allow_goes_on_up_to_the_room_last_known(join, provider, model):
    collector = join("rules: [{name: tenant, per: tenant, limit: {usd: 0.10}, offline: allow}]")
    collector.send(*(foreign_span(tenant="known") for _ in range(2)))
    assert call(model, tenant="known") == "ok"
    collector.stop()
    use_up(model, tenant="known")
    assert Decimal("0.06") <= provider.bill_usd <= Decimal("0.07")
    assert [call(model, tenant="new") for _ in range(3)] == ["ok"] * 3

    collector.start()
    assert spendfuse.flush()
    wait_until(lambda: not collector.guard.fleet.unreachable_seconds())
    use_up(model, tenant="new")
    spendfuse.flush()
    assert Decimal("0.09") <= ledger_usd(collector, tenant="new") <= Decimal("0.10")
    assert ledger_usd(collector) == provider.bill_usd + Decimal("0.03")


def test_offline_allow_judges_a_call_without_waiting_for_the_next_attempt(join, model, monkeypatch):
    monkeypatch.setattr(link, "FIRST_RETRY_SECONDS", 3600)
    collector = join("rules: [{name: tenant, per: tenant, limit: {usd: 0.02}, offline: allow}]")
    wait_until(lambda: collector.guard.rules_known)
    collector.stop()
    assert [call(model) for _ in range(4)] == ["ok", "exhausted", "exhausted", "exhausted"]


def test_the_longest_unused_sessions_are_returned(join, provider, model, monkeypatch):
    monkeypatch.setattr(holder, "MAX_LEASES", 4)
    monkeypatch.setattr(holder, "_RETURNS_PER_MESSAGE", 1)
    collector = join("rules: [{name: chat, per: session, limit: {usd: 0.04}}]")
    for _ in range(3):
        for session in range(8):
            call(model, session=f"s{session}")
    spendfuse.flush()
    for session in range(8):
        spent = ledger_usd(collector, session=f"s{session}")
        assert Decimal("0.039") <= spent <= Decimal("0.04")
    assert len(collector.guard.fleet._holder._leases) == 4


def test_idle_credit_is_returned(join, model, monkeypatch):
    collector = join("rules: [{name: company, limit: {usd: 100}}]")
    assert call(model) == "ok"
    spendfuse.flush()
    assert budget(collector, "company")["held"] > 0
    monkeypatch.setattr(holder, "IDLE_SECONDS", 0)
    monkeypatch.setattr(holder, "HEARTBEAT_SECONDS", 0.1)
    wait_until(lambda: budget(collector, "company")["held"] == 0)
    assert call(model) == "ok"
