"""What the audit costs: a shape in the program, and `spendfuse audit` of one day's ledger.

python -m tests.benchmarks.audit [--database-url postgres://...] [--calls 2000000 --days 30]
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from spendfuse.langchain.prompts import measure
from spendfuse.langchain.shapes import shape
from spendfuse_collector.store.database import sqlite_url
from tests.benchmarks.big_ledger import Traffic, fill
from tests.support.collector import SPENDFUSE
from tests.support.provider import prose

KEY = b"k" * 32


def with_shapes(entries):
    """Each run is a conversation, under a long system prompt, that grows with every call."""
    draw, run_id, messages = random.Random(0), None, []
    for entry in entries:
        if entry.run_id != run_id:
            run_id, messages = entry.run_id, [SystemMessage(prose(1_200))]
        messages.append(HumanMessage(f"{prose(50)} {draw.random()}"))
        reply = AIMessage(f"{prose(entry.output_tokens // 10 * 10)} {draw.random()}")
        facts = {"task": str(draw.random()), "node_visits": len(messages) // 2}
        entry.shape = shape(KEY, measure(messages, {}), reply, **facts)
        entry.input_tokens += 1_200
        messages.append(reply)
        yield entry


def program_rows():
    reply = AIMessage(prose(60))
    prompts = {
        "one message": [HumanMessage(prose(20))],
        "200 messages": [HumanMessage(prose(40)), reply] * 100,
        "1 MB": [HumanMessage(prose(190_000))],
    }
    for name, messages in prompts.items():
        works = {
            "Size": lambda messages=messages: measure(messages, {}),
            "Shape": lambda messages=messages: shape(KEY, measure(messages, {}), reply),
        }
        for work_name, work in works.items():
            seconds = min(timeit.repeat(work, number=100, repeat=20)) / 100
            yield f"{work_name} of {name}", f"{seconds * 1e6:,.1f} µs"


def audit_rows(database_url, traffic):
    asyncio.run(fill(database_url, with_shapes(traffic.entries())))
    env = os.environ | {"SPENDFUSE_DATABASE_URL": database_url, "SPENDFUSE_URL": ""}
    began = time.monotonic()
    with subprocess.Popen(
        [*SPENDFUSE, "audit", "--json"], env=env, stdout=subprocess.PIPE
    ) as child:
        report = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
    name = f"`spendfuse audit` of a day: {report['calls']:,} of {traffic.calls:,} calls"
    yield name, f"{time.monotonic() - began:.1f} s"
    yield "Its CPU time, start-up included", f"{usage.ru_utime + usage.ru_stime:.1f} s"
    yield (
        "Its peak memory",
        f"{usage.ru_maxrss / (2**20 if sys.platform == 'darwin' else 2**10):.0f} MB",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--database-url", help="an empty database; default: a new SQLite file")
    parser.add_argument("--calls", type=int, default=70_000)
    parser.add_argument("--days", type=float, default=1)
    options = parser.parse_args()
    print("| Work | Cost |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        url = options.database_url or sqlite_url(Path(folder))
        traffic = Traffic(calls=options.calls, days=options.days)
        for name, cost in (*program_rows(), *audit_rows(url, traffic)):
            print(f"| {name} | {cost} |")


if __name__ == "__main__":
    main()
