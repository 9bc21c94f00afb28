"""One cap over many real processes, judged by the provider's bill."""

import shutil
import threading
from decimal import Decimal
from pathlib import Path

import pytest

from spendfuse.link.replay import replay_spools
from spendfuse.settings import Settings
from tests.support.collector import wait_until
from tests.support.fleet import all_do, budget, ledger_usd
from tests.support.provider import Reply


def company(usd):
    return f"rules: [{{name: company, limit: {{usd: {usd}}}}}]"


def replay(collector, home):
    settings = Settings(home, url=collector.url, app_token=collector.tokens["app"])
    assert replay_spools(settings, 60)


@pytest.fixture
def home(faults_file):
    return Path(faults_file.parent, "home")


@pytest.mark.slow
def test_four_processes_on_sqlite_share_ten_cents(start_collector, start_workers, provider):
    collector = start_collector(company("0.10"))
    provider.always(Reply(delay_seconds=0.02))
    workers = start_workers(*[collector] * 4)
    assert set(all_do(workers, calls=20, threads=2)) == {"ok", "exhausted"}
    assert [worker.stop() for worker in workers] == [0] * 4
    assert Decimal("0.075") <= provider.bill_usd <= Decimal("0.10")
    row = budget(collector, "company")
    assert (row["spent"], row["held"], row["exhausted"]) == (provider.bill_usd, 0, True)


@pytest.mark.slow
def test_eight_processes_on_two_replicas_use_a_cap_to_the_full(
    start_collector, start_workers, provider, postgres_url
):
    replicas = [start_collector(company(3), postgres_url, process=True) for _ in range(2)]
    provider.always(Reply(delay_seconds=0.02))
    workers = start_workers(*replicas * 4)
    assert set(all_do(workers, calls=200, threads=3)) == {"ok", "exhausted"}
    for worker in workers:
        worker.stop()
    assert Decimal("2.85") <= provider.bill_usd <= 3
    for replica in replicas:
        assert ledger_usd(replica) == budget(replica, "company")["spent"] == provider.bill_usd


@pytest.mark.slow
def test_replicas_judge_a_per_model_cap_on_one_total(
    start_collector, start_workers, provider, postgres_url
):
    rules = "rules: [{name: models, per: model, limit: {usd: 0.002}}]"
    replicas = [start_collector(rules, postgres_url) for _ in range(2)]
    provider.always(Reply(tokens=60))
    workers = start_workers(*replicas)
    made = [workers[turn % 2].do(max_tokens=60)["ok"] for turn in range(6)]
    assert made[:2] == [1, 1]
    assert provider.bill_usd <= Decimal("0.002")
    for replica in replicas:
        wait_until(lambda r=replica: budget(r, "models")["spent"] == provider.bill_usd)


@pytest.mark.slow
def test_an_idle_process_s_credit_is_recalled_for_a_busy_one(
    start_collector, start_workers, provider
):
    collector = start_collector(company(1))
    idle, busy = start_workers(collector, collector)
    assert idle.do(calls=3)["ok"] == 3
    wait_until(lambda: budget(collector, "company")["held"] > Decimal("0.16"))
    busy.do(calls=100, max_tokens=1500)
    assert Decimal("0.99") <= provider.bill_usd <= 1


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_cap_holds_while_workers_the_collector_and_postgres_are_killed(
    start_collector, start_workers, provider, restartable_postgres, home
):
    collector = start_collector(company(3), restartable_postgres.create_database(), process=True)
    provider.always(Reply(delay_seconds=0.2))
    workers = start_workers(*[collector] * 4)
    for worker in workers:
        worker.order(calls=1000, threads=2, max_tokens=1500)

    def once_billed(usd):
        wait_until(lambda: provider.bill_usd >= Decimal(usd))

    once_billed("0.3")
    workers.pop().kill()
    once_billed("0.8")
    collector.kill()
    workers.pop().kill()
    collector.start()
    once_billed("1.6")
    restartable_postgres.restart()
    for worker in workers:
        assert worker.result()["exhausted"] == 2
        worker.stop()
    replay(collector, home)
    provider.wait_until_idle()

    row = budget(collector, "company")
    assert Decimal("2.85") <= provider.bill_usd <= row["spent"] + row["held"] <= 3
    # A hold is spooled before its request leaves, so each killed thread may have one to spare.
    assert 0 <= collector.total()["calls"] - len(provider.requests) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("lost", [True, False], ids=["lost with their disks", "stopped gracefully"])
def test_four_busy_workers_strand_little_or_nothing(
    start_collector, start_workers, provider, home, lost
):
    collector = start_collector("rules: [{name: company, window: month, limit: {usd: 5000}}]")
    provider.always(Reply(delay_seconds=0.02))
    workers = start_workers(*[collector] * 4)
    for worker in workers:
        worker.order(calls=10_000 if lost else 40, threads=2)
    wait_until(lambda: len(provider.requests) >= 320)
    for worker in workers:
        worker.kill() if lost else worker.stop()
    shutil.rmtree(home / "spool")
    row = budget(collector, "company")
    assert provider.bill_usd <= row["spent"] + row["held"]
    assert 0 < row["held"] < 50 if lost else row["held"] == 0


@pytest.mark.slow
def test_a_dead_caller_s_hold_shows_as_held_until_released(
    start_collector, start_workers, provider, home
):
    collector = start_collector("""
rules: [{name: company, limit: {usd: 1}}]
prices: {gpt-4o: {input: 0, output: 100}}
""")
    [worker] = start_workers(collector)
    done = threading.Event()
    provider.always(lambda request: done.wait(60) and Reply())
    worker.order(max_tokens=9000)
    wait_until(lambda: any(path.stat().st_size > 100 for path in home.glob("spool/*/*/*.calls")))
    worker.kill()
    done.set()
    assert budget(collector, "company")["held"] > Decimal("0.9")

    replay(collector, home)
    total, row = collector.total(), budget(collector, "company")
    assert (total["calls"], total["estimated_usd"]) == (1, total["usd"])
    assert Decimal("0.9") <= row["spent"] + row["held"] < Decimal("0.901")

    collector.admin.post("/v1/releases", json={"rule": "company"}).raise_for_status()
    assert budget(collector, "company")["held"] == 0
