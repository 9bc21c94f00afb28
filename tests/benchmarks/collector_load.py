"""Most routes and commands, and ingest, on a small ledger and on a large one.

    python -m tests.benchmarks.collector_load --calls 2000000

Routes are timed at a real `spendfuse serve`, and commands as whole processes that ask it. Figures
are medians of up to five tries; what takes over two seconds is tried once.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.benchmarks.big_ledger import RULES, fill, traffic_from, traffic_options
from tests.benchmarks.collector_cost import LOADS, STANDARD, peak_memory, time_collector
from tests.benchmarks.peers import print_table
from tests.support.collector import SPENDFUSE, ProcessCollector
from tests.support.postgres import Cluster

READS = (
    "/v1/spend?by=tenant&since=30d",
    "/v1/spend?by=tenant&since=20d12h",
    "/v1/spend?by=day,model&since=30d",
    "/v1/spend?by=hour&since=30d",
    "/v1/spend?by=day,plan&since=30d",
    "/v1/spend?by=day,stage&since=30d&tenant=tenant-7",
    "/v1/spend?by=tenant,model&since=30d",
    "/v1/spend?by=session&since=30d&limit=10",
    "/v1/spend?by=model&since=30d&session=session-7",
    "/v1/runs?since=30d",
    "/v1/runs?since=30d&tenant=tenant-7",
    "/v1/runs?since=30d&model=gpt-4o",
    "/v1/budgets",
    "/v1/budgets?q=tenant-7",
    "/v1/audit",
    "/v1/suggest?since=1d",
    "/v1/alerts",
    "/v1/actions",
    "/v1/kills",
    "/v1/rules",
    "/v1/state",
    "/metrics",
    "/readyz",
)
WRITES = {
    "PUT /v1/limits/tenant-daily?tenant=tenant-7": {"usd": "6000"},
    "DELETE /v1/limits/tenant-daily?tenant=tenant-7": None,
    "POST /v1/limits/company/raise": {"usd": "6000000"},
    "POST /v1/releases": {},
    "POST /v1/kills": {"match": {"tenant": "nobody"}, "for": "1s"},
}
COMMANDS = (
    "--help",
    "check budget.yaml",
    "schema",
    "migrate",
    "report --by tenant --since 30d",
    "budgets",
    "actions",
    "audit",
    "suggest --since 1d",
    "backtest budget.yaml --since 1d",
    "kill tenant=other --for 1s",
    "release company",
    "doctor",
)


def median_time(action, tries=5):
    seconds = []
    while len(seconds) < tries and sum(seconds) < 2:
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return f"{statistics.median(seconds) * 1000:,.0f} ms"


def time_report(collector, path):
    return median_time(lambda: collector.read.get(path).raise_for_status())


def time_route(collector, route, body=None, tries=5):
    def ask():
        collector.admin.request(*route.split(), json=body, timeout=600).raise_for_status()

    return median_time(ask, tries)


def time_command(collector, command, *, remote=True):
    env = os.environ | {"SPENDFUSE_HOME": str(collector.home)}
    env |= {"SPENDFUSE_DATABASE_URL": collector.database_url} | (
        collector.cli_env if remote else {}
    )

    def run():
        arguments = [*SPENDFUSE, *command.split()]
        subprocess.run(arguments, env=env, cwd=collector.home, check=True, capture_output=True)

    return median_time(run, tries=3)


def measure(folder, url, database_pids):
    began = time.perf_counter()
    with ProcessCollector(folder, RULES, url) as collector:
        figures = {"Start": f"{time.perf_counter() - began:.1f} s"}
        figures |= {f"`GET {path}`": time_route(collector, f"GET {path}") for path in READS}
        run_id = collector.read.get("/v1/runs?limit=1").json()["rows"][0]["id"]
        figures["`GET /v1/runs/{run_id}`"] = time_route(collector, f"GET /v1/runs/{run_id}")
        figures |= {f"`{r}`": time_route(collector, r, body, 1) for r, body in WRITES.items()}
        figures |= {f"`spendfuse {line}`": time_command(collector, line) for line in COMMANDS}
        figures["`spendfuse report`, no collector"] = time_command(
            collector, "report", remote=False
        )
        cost = time_collector(collector, database_pids, LOADS[STANDARD])
        figures["Ingest: CPU a span, spans a second"] = str(cost)
        return figures | {"Peak memory": peak_memory(collector.process.pid)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    traffic_options(parser)
    parser.add_argument("--database", choices=["postgres", "sqlite"], action="append")
    options = parser.parse_args()
    large, columns = traffic_from(options), {}
    for kind in options.database or ["postgres", "sqlite"]:
        for traffic in (dataclasses.replace(large, calls=1000), large):
            with contextlib.ExitStack() as stack:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                cluster = stack.enter_context(Cluster(durable=True)) if kind == "postgres" else None
                url = cluster.create_database() if cluster else f"sqlite:///{folder}/ledger.db"
                asyncio.run(fill(url, traffic.entries()))
                if cluster:
                    # Or autovacuum would catch up with the filling during the timings.
                    cluster.execute("VACUUM ANALYZE", url)
                    cluster.execute("CHECKPOINT", url)
                figures = measure(folder, url, [cluster.pid] if cluster else [])
                columns[f"{kind}, {traffic.calls:,} calls"] = figures
    print_table(["", *columns], ([n, *(c[n] for c in columns.values())] for n in figures))


if __name__ == "__main__":
    main()
