"""Time from `POST /v1/kills` to the provider seeing a killed stream closed, with a fleet listening.

One of the listeners is a real guarded program with an endless stream. The others hold the same
long poll from bare sockets in one process, so that the fleet fits on one machine.

Run: python -m tests.benchmarks.kill_latency [--listeners 500] [--kills 200]
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import re
import statistics
import tempfile
import time

from tests.support.collector import TOKENS, ProcessCollector, wait_until
from tests.support.postgres import Cluster, postgres_folder
from tests.support.provider import Provider, Reply
from tests.support.puppet import Puppet

RULES = "rules: [{name: day, per: tenant, window: day, limit: {usd: 1000}}]"


async def listen(port, name, last_heard):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    applied, seen = 0, ""
    while True:
        writer.write(
            f"GET /v1/state?process={name}&applied={applied}&seen={seen} HTTP/1.1\r\n"
            f"host: collector\r\nauthorization: Bearer {TOKENS['app']}\r\n\r\n".encode()
        )
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        if etag := re.search(r'etag: "(\w+)"', head):
            body = await reader.readexactly(int(re.search(r"content-length: (\d+)", head)[1]))
            applied, seen = json.loads(body)["version"], etag[1]
            last_heard.value = time.monotonic()


def run_fleet(port, count, last_heard):
    async def fleet():
        await asyncio.gather(*(listen(port, f"p{n}", last_heard) for n in range(count)))

    asyncio.run(fleet())


def applied_by(collector, count):
    [kill] = collector.admin.get("/v1/kills").json()["rows"]
    return kill["applied"] == count


def measure(database_url, listeners, kills):
    closed_ms, heard_ms = [], []
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        provider = stack.enter_context(Provider())
        collector = stack.enter_context(ProcessCollector(folder, RULES, database_url))
        program = stack.enter_context(
            Puppet(provider.url, collector.env | {"SPENDFUSE_HOME": folder})
        )
        processes = multiprocessing.get_context("spawn")
        last_heard = processes.RawValue("d")
        fleet = processes.Process(
            target=run_fleet, args=(collector.port, listeners - 1, last_heard)
        )
        fleet.start()
        stack.callback(fleet.terminate)
        # Slow chunks, so that the kill itself has to end the read.
        provider.always(Reply(endless=True, chunk_seconds=0.2))
        for trial in range(kills + 1):
            program.tell(("stream", "astream")[trial % 2], "acme")
            provider.wait_for_requests(trial + 1)
            time.sleep(0.4)
            sent_at = time.monotonic()
            kill = collector.admin.post("/v1/kills", json={"match": {"tenant": "acme"}}).json()
            assert program.answer() == "killed"
            provider.wait_until_idle()
            closed_ms.append((provider.requests[trial].closed_at - sent_at) * 1000)
            wait_until(lambda: applied_by(collector, listeners))
            heard_ms.append((last_heard.value - sent_at) * 1000)
            collector.admin.delete(f"/v1/kills/{kill['id']}")
            time.sleep(0.6)
    # The first kill waits for the fleet to start.
    return closed_ms[1:], heard_ms[1:]


def percentiles(values):
    cuts = statistics.quantiles(values, n=100, method="inclusive")
    return f"{cuts[49]:.0f} | {cuts[98]:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--listeners", type=int, default=500)
    parser.add_argument("--kills", type=int, default=200)
    options = parser.parse_args()
    print(
        "| Database | Listeners | Kills | Upstream closed, p50 ms | p99 ms "
        "| Last listener told, p50 ms | p99 ms |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    with contextlib.ExitStack() as stack:
        databases = {"SQLite": None}
        if postgres_folder():
            databases["Postgres"] = stack.enter_context(Cluster(durable=True)).create_database()
        for name, url in databases.items():
            figures = " | ".join(map(percentiles, measure(url, options.listeners, options.kills)))
            print(f"| {name} | {options.listeners} | {options.kills} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
