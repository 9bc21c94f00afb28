"""Ingest and reports of a real `spendfuse serve`, on an empty ledger and on a large one.

    python -m tests.benchmarks.collector_load --calls 2000000

CPU is the server's and Postgres's together, read from /proc. Spans are another sender's, priced
by the collector, under three shared rules.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.benchmarks.big_ledger import RULES, fill, in_batches, traffic_from, traffic_options
from tests.support.collector import PROTOBUF, ProcessCollector
from tests.support.postgres import Cluster
from tests.support.spans import export_request, foreign_span

REPORTS = (
    "/v1/spend?by=tenant&since=30d",
    "/v1/spend?by=tenant&since=20d12h",
    "/v1/spend?by=day,model&since=30d",
    "/v1/spend?by=hour&since=30d",
    "/v1/spend?by=day,plan&since=30d",
    "/v1/spend?by=day,stage&since=30d&tenant=tenant-7",
    "/v1/spend?by=tenant,model&since=30d",
    "/v1/spend?by=session&since=30d&limit=10",
    "/v1/runs?since=30d",
    "/v1/runs?since=30d&tenant=tenant-7",
    "/metrics",
)


def cpu_seconds(pid):
    """Of a process and its children, living or ended."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children))
    return 0


def peak_megabytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def bodies(traffic, spans, batch_size, seed):
    recent = dataclasses.replace(traffic, calls=spans, days=0.001, seed=seed)
    return [
        export_request(map(_span, batch)).SerializeToString()
        for batch in in_batches(recent.entries(), batch_size)
    ]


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


def post_all(collector, requests, senders):
    def post(body):
        while (answer := collector.app.post("/v1/traces", content=body, headers=PROTOBUF)).is_error:
            assert answer.status_code == 503, answer.content
            time.sleep(0.2)

    with ThreadPoolExecutor(senders) as threads:
        list(threads.map(post, requests))


def time_ingest(collector, pids, requests, spans, senders):
    """Microseconds of CPU a span, and spans a second."""
    calls = collector.total()["calls"]
    cpu, began = sum(map(cpu_seconds, pids)), time.perf_counter()
    post_all(collector, requests, senders)
    seconds, cpu = time.perf_counter() - began, sum(map(cpu_seconds, pids)) - cpu
    assert collector.total()["calls"] == calls + spans
    return f"{cpu / spans * 1e6:,.0f} µs, {spans / seconds:,.0f}/s"


def time_report(collector, path):
    def once():
        began = time.perf_counter()
        collector.read.get(path).raise_for_status()
        return time.perf_counter() - began

    return f"{statistics.median(once() for _ in range(5)) * 1000:,.0f} ms"


def measure(folder, url, database_pids, traffic, spans, seed):
    began = time.perf_counter()
    with ProcessCollector(folder, RULES, url) as collector:
        figures = {"Start": f"{time.perf_counter() - began:.2f} s"}
        for path in REPORTS:
            figures[f"`{path}`"] = time_report(collector, path)
        pids = [collector.process.pid, *database_pids]
        post_all(collector, bodies(traffic, 1024, 512, seed), 1)
        for name, count, size, senders in (
            ("Batches of 512", spans, 512, 2),
            ("One span a request, in turn", 500, 1, 1),
            ("One span a request, 16 at once", 2000, 1, 16),
            ("Overload: 100 senders of 512", spans * 2, 512, 100),
        ):
            seed += 1
            requests = bodies(traffic, count, size, seed)
            figures[name] = time_ingest(collector, pids, requests, count, senders)
        figures["Peak memory"] = f"{peak_megabytes(collector.process.pid):.0f} MB"
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    traffic_options(parser)
    parser.add_argument("--spans", type=int, default=25_600, help="for each timing of ingest")
    parser.add_argument("--database", choices=["postgres", "sqlite"], action="append")
    options = parser.parse_args()
    traffic, columns = traffic_from(options), {}
    for kind in options.database or ["postgres", "sqlite"]:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            cluster = stack.enter_context(Cluster(durable=True)) if kind == "postgres" else None
            for seed, calls in ((100, 0), (200, traffic.calls)):
                url = cluster.create_database() if cluster else f"sqlite:///{folder}/{seed}.db"
                if calls:
                    asyncio.run(fill(url, traffic.entries()))
                    if cluster:
                        # Or autovacuum would catch up with the filling while ingest is timed.
                        cluster.execute("VACUUM ANALYZE", url)
                        cluster.execute("CHECKPOINT", url)
                pids = [cluster.pid] if cluster else []
                figures = measure(folder, url, pids, traffic, options.spans, seed)
                columns[f"{kind}, {calls:,} calls"] = figures
    print(f"| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name in figures:
        print(f"| {name} | {' | '.join(column[name] for column in columns.values())} |")


if __name__ == "__main__":
    main()
