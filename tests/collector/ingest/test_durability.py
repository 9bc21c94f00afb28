"""Real collectors under crashes, replicas, poolers and abuse."""

import contextlib
import gzip
import json
import random
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import httpx2
import pytest

from tests.support.collector import PROTOBUF, ProcessCollector, wait_until
from tests.support.ledger import agreed_totals
from tests.support.postgres import RUN_AS, free_port, private_folder, require
from tests.support.spans import export_request, foreign_span, our_span

RULES = """
rules:
  - {name: conversation, per: session, limit: {usd: 1000}}
  - {name: tenant, per: tenant, limit: {usd: 1000}}
  - {name: company, limit: {usd: 1000}}
"""
PRICE = Decimal("0.015")


def labelled(draw):
    return {"tenant": f"t{draw.randrange(20)}", "session": f"s{draw.randrange(20)}"}


def spent_by_rule(collector):
    spent = dict.fromkeys(("conversation", "tenant", "company"), 0)
    for row in collector.read.get("/v1/budgets?limit=1000").json()["rows"]:
        spent[row["rule"]] += Decimal(row["spent"])
    return spent


def assert_all_agree(collector, calls):
    assert collector.db_read(agreed_totals)["calls"] == calls
    assert Decimal(collector.total()["usd"]) == calls * PRICE
    assert set(spent_by_rule(collector).values()) == {calls * PRICE}


def send_overlapping_batches(replicas):
    """Every span several times, shuffled, to both replicas at once. Gives the number of calls."""
    draw = random.Random(0)
    ours = [our_span(**labelled(draw), run=f"run{draw.randrange(30)}") for _ in range(400)]
    twins = [foreign_span(parent=call, **labelled(draw)) for call in ours[:100]]
    others = [foreign_span(**labelled(draw)) for _ in range(100)]
    spans = ours + twins + others
    batches = [draw.sample(draw.choice([ours, spans]), 80) for _ in range(30)]
    batches += [spans[start::10] for start in range(10)]
    draw.shuffle(batches)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: replicas[n % 2].send(*batches[n]), range(len(batches))))
    return len(ours) + len(others)


def test_batches_sent_again_to_two_replicas_count_once(start_collector, database_url, request):
    replicas = [start_collector(RULES, database_url) for _ in range(2)]

    assert_all_agree(replicas[0], send_overlapping_batches(replicas))

    if database_url.startswith("postgres"):
        # The collector would retry after one, so ask the server.
        assert "deadlock" not in request.getfixturevalue("postgres").log()


@pytest.mark.slow
def test_no_acknowledged_span_is_lost_to_kill_9(start_collector, database_url):
    collector = start_collector(RULES, database_url, process=True)
    sent, acknowledged = [], []

    def keep_sending(seed):
        draw = random.Random(seed)
        with contextlib.suppress(httpx2.TransportError):
            while True:
                name = f"batch-{draw.random()}"
                batch = [foreign_span(**labelled(draw), stage=name) for _ in range(50)]
                sent.append(batch)
                collector.send(*batch)
                acknowledged.append(name)

    for crash in range(3):
        with ThreadPoolExecutor(3) as threads:
            senders = [threads.submit(keep_sending, (crash * 3) + n) for n in range(3)]
            goal = len(acknowledged) + 10
            try:
                wait_until(lambda goal=goal: len(acknowledged) >= goal)
            finally:
                collector.kill()
        assert [sender.result() for sender in senders] == [None] * 3
        collector.start()
        stored = {row["stage"]: row["calls"] for row in collector.spend(by="stage")}
        assert stored.keys() >= set(acknowledged)
        assert set(stored.values()) == {50}

    for batch in sent:
        collector.send(*batch)
    assert_all_agree(start_collector(RULES, database_url), 50 * len(sent))


@pytest.mark.slow
def test_replicas_that_start_together_migrate_once(tmp_path, database_url):
    replicas = [ProcessCollector(tmp_path / str(n), RULES, database_url) for n in range(3)]
    with contextlib.ExitStack() as running, ThreadPoolExecutor(3) as threads:
        for replica in list(threads.map(running.enter_context, replicas)):
            replica.send(foreign_span())
        assert replicas[0].total()["calls"] == 3


@pytest.mark.slow
def test_an_outage_of_postgres_is_a_503_and_then_over(start_collector, restartable_postgres):
    collector = start_collector(RULES, restartable_postgres.create_database())
    collector.send(foreign_span(tenant="a", session="s"))
    body = export_request([foreign_span(tenant="a", session="s")]).SerializeToString()

    restartable_postgres.stop()
    answer = collector.app.post("/v1/traces", content=body, headers=PROTOBUF)
    assert (answer.status_code, answer.headers["retry-after"]) == (503, "2")
    assert collector.read.get("/v1/spend").status_code == 503
    assert collector.anonymous.get("/readyz").status_code == 503
    assert collector.anonymous.get("/healthz").status_code == 200
    assert "spendfuse_database_up 0" in collector.read.get("/metrics").text

    restartable_postgres.start()
    assert collector.app.post("/v1/traces", content=body, headers=PROTOBUF).status_code == 200
    restartable_postgres.restart()
    assert collector.anonymous.get("/readyz").status_code == 200
    assert_all_agree(collector, 2)


@pytest.fixture
def pooled_url(postgres, postgres_url):
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    require(program, "PgBouncer is not installed")
    folder, port = private_folder(), free_port()
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=spendfuse\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
    )
    command = [program, folder / "pgbouncer.ini"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **RUN_AS) as pooler:
        try:
            assert any("listening on" in line for line in pooler.stderr)
            threading.Thread(target=pooler.stderr.read, daemon=True).start()
            yield postgres_url.replace(f":{postgres.port}/", f":{port}/")
        finally:
            pooler.kill()
            pooler.wait()
            shutil.rmtree(folder)


@pytest.mark.slow
def test_replicas_work_through_pgbouncer_in_transaction_mode(pooled_url, start_collector):
    replicas = [start_collector(RULES, pooled_url) for _ in range(2)]

    assert "pooler" in replicas[0].collector.db.description
    assert_all_agree(replicas[0], send_overlapping_batches(replicas))
    replicas[0].admin.post("/v1/kills", json={"match": {"tenant": "t1"}, "reason": "test"})
    wait_until(lambda: replicas[1].app.get("/v1/state").json()["kills"])


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads memory from /proc")
def test_bombs_are_refused_in_bounded_memory(start_collector, database_url):
    collector = start_collector(RULES, database_url, process=True)
    json_type = {"content-type": "application/json"}
    spaces = (gzip.compress(b" " * 200_000_000), json_type)
    empty_messages = (gzip.compress(b"\n\0" * 10_000_000), PROTOBUF)

    def post(bomb):
        headers = bomb[1] | {"content-encoding": "gzip"}
        return collector.app.post("/v1/traces", content=bomb[0], headers=headers).status_code

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(post, [spaces] * 8)) == {413}
        assert set(threads.map(post, [empty_messages] * 2)) == {413}

    status = Path(f"/proc/{collector.process.pid}/status").read_text()
    assert int(status.split("VmHWM:")[1].split()[0]) < 300 * 1024
    collector.send(foreign_span())


def test_it_stops_cleanly_with_long_polls_open_and_logs_json(start_collector):
    collector = start_collector(RULES, process=True)
    seen = collector.app.get("/v1/state").headers["etag"].strip('"')

    def poll(process):
        return collector.app.get("/v1/state", params={"process": process, "seen": seen}).status_code

    with ThreadPoolExecutor(5) as threads:
        polls = threads.map(poll, "abcde")
        wait_until(lambda: "listening_processes 5" in collector.read.get("/metrics").text)
        assert collector.stop() == 0
        assert set(polls) == {204}

    lines = [json.loads(line) for line in collector.output().splitlines() if line.startswith("{")]
    assert {line["level"] for line in lines} == {"info"}
    assert lines[-1]["message"] == "stopped"
    assert f"Dashboard: {collector.url}\n" in collector.output()
    assert not any(token in collector.output() for token in collector.tokens.values())
