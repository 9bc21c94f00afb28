"""Every page of the dashboard, from a real `spendfuse serve` on a large ledger.

    python -m tests.benchmarks.dashboard --calls 2000000

Each figure is the median of five requests, to the last byte of the HTML.
"""

import argparse
import asyncio
import contextlib
import re
import tempfile
from pathlib import Path

from tests.benchmarks.big_ledger import RULES, fill, traffic_from, traffic_options
from tests.benchmarks.collector_load import time_report
from tests.support.collector import ProcessCollector
from tests.support.postgres import Cluster

PAGES = (
    "/",
    "/?range=24h",
    "/?range=90d",
    "/?by=tenant",
    "/?by=tenant&range=24h",
    "/?by=plan",
    "/?by=session",
    "/?tenant=tenant-7",
    "/?tenant=tenant-7&range=24h",
    "/?model=gpt-4o",
    "/?plan=paid",
    "/?session=session-7",
    "/?tenant=tenant-7&session=session-7",
    "/?tenant=tenant-7&session=session-7&by=model",
    "/budgets",
    "/budgets?q=tenant-7",
    "/runs",
    "/runs?range=24h",
    "/runs?tenant=tenant-7",
    "/runs?plan=paid",
    "/alerts",
    # Last, because the audit goes on in the background.
    "/findings",
)


def measure(folder, url):
    with ProcessCollector(folder, RULES, url) as collector:
        dearest_run = re.search(r'href="(/runs/[^"]+)"', collector.read.get("/runs").text)[1]
        figures = {"`/runs/{id}`": time_report(collector, dearest_run)}
        return figures | {f"`{path}`": time_report(collector, path) for path in PAGES}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    traffic_options(parser)
    parser.add_argument("--database", choices=["postgres", "sqlite"], action="append")
    parser.add_argument("--filled", metavar="URL", help="a database that big_ledger has filled")
    options = parser.parse_args()
    traffic, columns = traffic_from(options), {}
    for kind in ["filled"] if options.filled else options.database or ["postgres", "sqlite"]:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            cluster = stack.enter_context(Cluster()) if kind == "postgres" else None
            url = cluster.create_database() if cluster else options.filled
            url = url or f"sqlite:///{folder}/ledger.db"
            if not options.filled:
                asyncio.run(fill(url, traffic.entries()))
            if cluster:
                cluster.execute("VACUUM ANALYZE", url)
            columns[kind] = measure(folder, url)
    print(f"| Page | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for page in columns[kind]:
        print(f"| {page} | {' | '.join(column[page] for column in columns.values())} |")


if __name__ == "__main__":
    main()
