"""Worker processes for tests of shared caps, and the figures to judge them by."""

import json
import subprocess
import sys
import time
from collections import Counter
from decimal import Decimal

from spendfuse_collector.store import dialect
from tests.support.programs import program_environment


class Worker:
    """See `fleet_worker.obey` for what an order may say."""

    def __init__(self, provider, collector, env=None):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.support.fleet_worker", provider.url],
            env=program_environment(collector.env | (env or {})),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def order(self, **order):
        print(json.dumps(order), file=self.process.stdin, flush=True)

    def result(self):
        return Counter(json.loads(self.process.stdout.readline()))

    def do(self, **order):
        self.order(**order)
        return self.result()

    def stop(self):
        self.process.communicate(timeout=60)
        return self.process.returncode

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        self.process.stdin.close()


def all_do(workers, **order):
    for worker in workers:
        worker.order(**order)
    return sum((worker.result() for worker in workers), Counter())


def budget(collector, rule, measure="usd", **key):
    """One row of /v1/budgets with its amounts as numbers, or None."""
    for row in collector.read.get("/v1/budgets", params={"q": rule}).json()["rows"]:
        if (row["rule"], row["measure"]) == (rule, measure) and key.items() <= row["key"].items():
            return row | {figure: Decimal(row[figure]) for figure in ("limit", "spent", "held")}
    return None


def shift_collector_clock(monkeypatch):
    """The clock of a SQLite collector in this process; add to its `offset_seconds`."""

    class Clock:
        offset_seconds = 0

        def time(self):
            return time.time() + self.offset_seconds

    monkeypatch.setattr(dialect, "time", Clock())
    return dialect.time


def ledger_usd(collector, **params):
    return Decimal(collector.total(**params)["usd"])
