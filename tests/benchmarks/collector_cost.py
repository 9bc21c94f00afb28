"""What it costs to store a span: a real `spendfuse serve` against MLflow's OTLP endpoint.

    python -m tests.benchmarks.collector_cost [--without-mlflow]

CPU is the server's and Postgres's together, read from /proc, with fsync on. Spans are another
sender's, priced by the collector, under three shared rules. MLflow stores whole traces.
"""

import argparse
import contextlib
import dataclasses
import os
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx2

from tests.benchmarks.big_ledger import RULES, Traffic, in_batches
from tests.benchmarks.peers import (
    clean_environment,
    install,
    installed_version,
    peers_option,
    print_table,
)
from tests.support.collector import PROTOBUF, ProcessCollector, wait_until
from tests.support.postgres import Cluster, free_port
from tests.support.spans import export_request, foreign_span


class Load(NamedTuple):
    traffic: Traffic
    batch_size: int = 512
    senders: int = 2


STANDARD = "Batches of 512; 1,000 tenants, 20,000 sessions"
LOADS = {
    STANDARD: Load(Traffic(51_200)),
    "Every call a run of its own": Load(Traffic(25_600, calls_a_run=1)),
    "100,000 tenants, a million sessions": Load(Traffic(25_600, 100_000, 1_000_000)),
    "One span a request, in turn": Load(Traffic(500), 1, 1),
    "One span a request, 16 at once": Load(Traffic(2000), 1, 16),
    "Overload: 100 senders of 512": Load(Traffic(102_400), 512, 100),
}
MLFLOW_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",  # or it downloads prices
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


class Cost(NamedTuple):
    cpu_microseconds: float
    spans_a_second: float

    def __str__(self):
        return f"{self.cpu_microseconds:,.0f} µs, {self.spans_a_second:,.0f}/s"


def family(pid):
    """A process and its descendants."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        yield pid
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from family(child)


def cpu_seconds(pids):
    """With that of children that have ended."""
    ticks = 0
    for pid in (member for head in pids for member in family(head)):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            stat = Path(f"/proc/{pid}/stat").read_text()
            ticks += sum(map(int, stat.rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def peak_memory(pid):
    statuses = (Path(f"/proc/{member}/status").read_text() for member in family(pid))
    return f"{sum(int(s.split('VmHWM:')[1].split()[0]) for s in statuses) / 1024:.0f} MB"


def _span(entry):
    span = foreign_span(
        input_tokens=entry.input_tokens,
        output_tokens=entry.output_tokens,
        response_id=entry.response_id,
        at=entry.ended_ns / 1e9,
        trace_id=entry.trace_id,
        **entry.labels,
    )
    span.parent_span_id = entry.parent_span_id
    return span


def time_ingest(client, pids, load):
    recent = dataclasses.replace(load.traffic, days=0.001, seed=time.time_ns())
    batches = in_batches(recent.entries(), load.batch_size)
    bodies = [export_request(map(_span, batch)).SerializeToString() for batch in batches]

    def post(body):
        while (answer := client.post("/v1/traces", content=body, headers=PROTOBUF)).is_error:
            assert answer.status_code == 503, answer.content
            time.sleep(0.2)

    cpu, began = cpu_seconds(pids), time.perf_counter()
    with ThreadPoolExecutor(load.senders) as threads:
        list(threads.map(post, bodies))
    seconds, cpu = time.perf_counter() - began, cpu_seconds(pids) - cpu
    return Cost(cpu / recent.calls * 1e6, recent.calls / seconds)


def time_collector(collector, database_pids, load):
    """After a warm-up, and only if every span was stored."""
    pids = [collector.process.pid, *database_pids]
    time_ingest(collector.app, pids, Load(Traffic(1024)))
    calls = collector.total()["calls"]
    cost = time_ingest(collector.app, pids, load)
    assert collector.total()["calls"] == calls + load.traffic.calls
    return cost


def measure_spendfuse(folder, url, database_pids):
    began = time.perf_counter()
    with ProcessCollector(folder, RULES, url) as collector:
        figures = {"Start, on an empty database": f"{time.perf_counter() - began:.1f} s"}
        figures |= {name: time_collector(collector, database_pids, LOADS[name]) for name in LOADS}
        return figures | {"Peak memory": peak_memory(collector.process.pid)}


def measure_mlflow(python, folder, cluster):
    port, url = free_port(), cluster.create_database()
    options = ["--workers=1", "--host=127.0.0.1", f"--port={port}"]
    options.append(f"--backend-store-uri={url.replace('postgres:', 'postgresql+psycopg2:')}")
    headers = {"x-mlflow-experiment-id": "0"}
    began = time.perf_counter()
    server = subprocess.Popen(
        [python, "-m", "mlflow", "server", *options],
        cwd=folder,
        env=clean_environment(**MLFLOW_SETTINGS),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    address = f"http://127.0.0.1:{port}"
    client = httpx2.Client(base_url=address, headers=headers, timeout=300, trust_env=False)

    def is_ready():
        assert server.poll() is None, "MLflow did not start"
        with contextlib.suppress(httpx2.TransportError):
            return client.get("/health").is_success

    try:
        wait_until(is_ready, 180)
        figures = {"Start, on an empty database": f"{time.perf_counter() - began:.1f} s"}
        pids = [server.pid, cluster.pid]
        time_ingest(client, pids, Load(Traffic(1024), senders=1))
        figures[STANDARD] = time_ingest(client, pids, Load(Traffic(5120), senders=1))
        single = "One span a request, in turn"
        figures[single] = time_ingest(client, pids, Load(Traffic(200), 1, 1))
        return figures | {"Peak memory": peak_memory(server.pid)}
    finally:
        client.close()
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    peers_option(parser)
    parser.add_argument("--without-mlflow", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Cluster(durable=True) as cluster:
        columns = {
            "Postgres": measure_spendfuse(folder, cluster.create_database(), [cluster.pid]),
            "SQLite": measure_spendfuse(folder, f"sqlite:///{folder}/ledger.db", []),
        }
        if not options.without_mlflow:
            python = install(options.peers, "mlflow[db]")
            peer = measure_mlflow(python, folder, cluster)
            for figures in columns.values():
                ratio = peer[STANDARD].cpu_microseconds / figures[STANDARD].cpu_microseconds
                figures["Less CPU than MLflow"] = f"{ratio:.1f} times"
            columns[f"MLflow {installed_version(python, 'mlflow')}, Postgres"] = peer
    rows = ([n, *(str(c.get(n, "")) for c in columns.values())] for n in columns["Postgres"])
    print_table(["CPU a span, and spans a second", *columns], rows)


if __name__ == "__main__":
    main()
