"""What shared caps cost: a lease's round trip, how often a call waits for one, and the spool.

python -m tests.benchmarks.leases [--scale 0.1]
"""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

from spendfuse.guard.calls import Call
from spendfuse.guard.demand import Demand
from spendfuse.guard.guard import Guard
from spendfuse.guard.scope import Run
from spendfuse.guard.tickets import Ticket
from spendfuse.guard.waiting import admit
from spendfuse.link.holder import Holder
from spendfuse.link.link import Link
from spendfuse.pricing.usage import Usage
from spendfuse.rules.loader import parse_rules
from spendfuse.settings import Settings
from spendfuse.wire.leases import FOREVER, Grant, Reply
from tests.support.collector import PROTOBUF, ProcessCollector, wait_until
from tests.support.postgres import Cluster, postgres_folder
from tests.support.spans import export_request, foreign_span

RULES = """
rules:
  - {name: company, window: month, limit: {usd: 500000}}
  - {name: tenant, per: tenant, window: day, limit: {usd: 5000}}
  - {name: conversation, per: session, limit: {usd: 2}}
"""
LABELS = {"service": "app", "provider": "openai", "model": "gpt-4o", "tenant": "acme"}
RATES = SimpleNamespace(input_nano=2500, output_nano=10_000, request_nano=0, tool_call_nano=0)
SIZE = SimpleNamespace(quick_bound=2000, tight_bound=lambda: 2000, estimate=lambda: 2000)
COST = (15_000_000, 3000, 2000, 1000, 1)
_ids = itertools.count(1)


def make_call(guard, labels, provider_seconds=0.0):
    """One call with no LangChain: (seconds to be admitted, whether it waited, seconds to spool)."""
    plan, link = guard.plan("chat", labels), guard.fleet
    ticket = Ticket(plan, Run(time.monotonic()), Demand(SIZE, lambda _: RATES, 4000))
    began = time.perf_counter()
    admit(guard, ticket)
    admitted = time.perf_counter()
    call = Call("chat", labels, ticket.run.id, ticket.run.trace_id, next(_ids), 0, time.time_ns())
    call.memo, call.estimate = plan.memo, COST
    call.holds = [(account, held) for _, account, held in ticket.holds]
    call.leases = [account.lease_name() for account, _ in call.holds if account.shared]
    call.ended_ns, call.requests, call.cost_nano_usd = time.time_ns(), 1, COST[0]
    call.usage, call.response_id = Usage(2000, 1000), f"chatcmpl-{call.span_id:029d}"
    call.response_model, call.shape = "gpt-4o-2024-08-06", "s" * 120
    sending = time.perf_counter()
    link.sending(call)
    sent = time.perf_counter()
    if provider_seconds:
        time.sleep(provider_seconds)
    guard.settle(ticket, COST)
    finishing = time.perf_counter()
    link.finished(call)
    return admitted - began, bool(ticket.number), sent - sending + time.perf_counter() - finishing


@contextlib.contextmanager
def linked(collector):
    guard = Guard()
    settings = Settings(collector.home, url=collector.url, app_token=collector.tokens["app"])
    guard.fleet = Link(guard, settings)
    guard.fleet.start()
    wait_until(lambda: guard.rules_known)
    with contextlib.closing(guard.fleet):
        yield guard


def admit_only(guard, labels):
    """As `make_call`, but no span goes out, so the collector has nothing else to do."""
    demand = Demand(SIZE, lambda _: RATES, 4000)
    ticket = Ticket(guard.plan("chat", labels), Run(time.monotonic()), demand)
    began = time.perf_counter()
    admit(guard, ticket)
    waited_seconds = time.perf_counter() - began
    guard.settle(ticket, COST)
    return (waited_seconds,)


def first_calls_ms(guard, count, call=make_call):
    """How long the first call of a session waits: one round trip, and the threads' hand-overs."""
    waits = []
    for _ in range(count):
        waits.append(call(guard, LABELS | {"session": f"s{next(_ids)}"})[0] * 1000)
        time.sleep(0.002)
    percentiles = statistics.quantiles(waits[10:], n=100)
    return f"{percentiles[49]:.1f}, {percentiles[98]:.1f}"


def flood(collector, started):
    with collector.client(collector.tokens["app"]) as client:
        spans = [
            foreign_span(tenant="acme" if n % 50 == 0 else f"t{n}", session=f"f{n}")
            for n in range(512)
        ]
        while True:
            for span in spans:
                span.end_time_unix_nano = time.time_ns()
                span.attributes[3].value.int_value = span.attributes[4].value.int_value = 1
            body = export_request(spans).SerializeToString()
            client.post("/v1/traces", content=body, headers=PROTOBUF)
            started.set()


@contextlib.contextmanager
def flooded(collector):
    forking = multiprocessing.get_context("fork")
    started = forking.Event()
    senders = [forking.Process(target=flood, args=(collector, started)) for _ in range(2)]
    for sender in senders:
        sender.start()
    try:
        started.wait(60)
        yield
    finally:
        for sender in senders:
            sender.kill()
            sender.join()


def measure(database_url, scale):
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessCollector(Path(folder), RULES, database_url) as collector,
    ):
        with linked(collector) as guard:
            idle = first_calls_ms(guard, int(1000 * scale), admit_only)
            recording = first_calls_ms(guard, int(1000 * scale))
            busy = [make_call(guard, LABELS, 0.001) for _ in range(int(10_000 * scale))]
            tight = [make_call(guard, LABELS) for _ in range(int(10_000 * scale))]
        with flooded(collector), linked(collector) as guard:
            saturated = first_calls_ms(guard, int(500 * scale))
    return {
        "A new session's lease, idle: p50, p99 ms": idle,
        "The same while those calls' spans are stored": recording,
        "The same while ingest is saturated": saturated,
        "Calls of a busy account that wait, %": f"{100 * statistics.mean(c[1] for c in busy):.2f}",
        "Spooling a call, median µs": f"{1e6 * statistics.median(c[2] for c in tight):.1f}",
    }


def megabytes_after_sessions(count):
    """What a holder keeps after a tenth of the sessions and after all. The replies are made up."""
    rule = parse_rules(RULES, "rules").rules[-1]
    clocks = {"now": time.monotonic, "epoch_seconds": time.time}
    holder = Holder("a", **clocks, waiters=list, review=list, wake=list, on_kept=print)
    figures = dict.fromkeys(("ceiling", "others_spent", "others_taken", "raised_limit"), 0)
    terms = {"window": FOREVER, "valid_seconds": None, "fixed_limit": None, "scarce": False}
    sizes = []
    tracemalloc.start()
    for number in range(1, count + 1):
        holder.report_soon(holder.account(rule, (("tenant", ""), ("session", f"s{number}")), "usd"))
        if number % 100 == 0 and (message := holder.message()):
            grants = [
                Grant(number=report.number, retry_seconds=0, **figures, **terms)
                for report in message.leases
                if not report.closing
            ]
            holder.receive(Reply(seq=message.seq, grants=grants))
        if number in (count // 10, count):
            sizes.append(f"{tracemalloc.get_traced_memory()[0] / 1e6:.1f}")
    tracemalloc.stop()
    return ", ".join(sizes)


def main(scale=1.0):
    columns = {"SQLite": measure(None, scale)}
    if postgres_folder():
        with Cluster(durable=True) as cluster:
            columns["Postgres"] = measure(cluster.create_database(), scale)
    print(f"| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for row in columns["SQLite"]:
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")
    sessions = int(1_000_000 * scale)
    print(
        f"\nLeases in memory after {sessions // 10:,} and {sessions:,} sessions, MB: "
        f"{megabytes_after_sessions(sessions)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    main(parser.parse_args().scale)
