"""What Spendfuse adds at start-up, and how its cost grows with rules, prompts and calls.

python -m tests.benchmarks.overhead_scaling --calls 1000000
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time

from tests.benchmarks.overhead import (
    RULES,
    Pair,
    Program,
    added_microseconds,
    check_ledger,
    running_collector,
)
from tests.benchmarks.overhead_workloads import SCALED
from tests.benchmarks.peers import clean_environment, print_table
from tests.support.provider import Provider, Reply

_REPORT = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], flush=True)"
_CLIENT = """
import sys
from tests.support.provider_clients import chat_model
model = chat_model(sys.argv[1])
"""
# Some of the work waits for the first call, so start-up alone would hide it.
STARTS = {
    "A program that never imports LangChain": "",
    "A LangChain program, until its client is made": _CLIENT,
    "The same, until its first reply": f"{_CLIENT}model.invoke('Hello')",
}


def start_once(source, url, variables):
    """Milliseconds until the source has run, and the peak of its memory in megabytes."""
    command, began = [sys.executable, "-c", f"{source}\n{_REPORT}", url], time.perf_counter()
    env = clean_environment(**variables)
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as program:
        kilobytes = int(program.stdout.readline())
        return (time.perf_counter() - began) * 1000, kilobytes / 1000


def start_up_rows(rounds):
    with running_collector() as (_, guarded), Provider() as provider:
        provider.always(Reply(tokens=20))
        for name, source in STARTS.items():
            pairs = [
                [start_once(source, provider.url, variables) for variables in ({}, guarded)]
                for _ in range(rounds + 1)
            ][1:]
            bare_ms = statistics.median(bare[0] for bare, _ in pairs)
            added = [statistics.median(ours[n] - bare[n] for bare, ours in pairs) for n in (0, 1)]
            yield [name, f"{bare_ms:,.0f}", f"{added[0]:,.1f}", f"{added[1]:,.1f}"]


@contextlib.contextmanager
def guarded_program(rules=RULES):
    with running_collector(rules) as (collector, guarded), Program(**guarded) as program:
        yield program
        check_ledger(collector, program.calls)


def many_rules(count):
    """All of them apply to every call: a third each of call, run and shared rules."""
    kinds = ("per: call", "per: run", "per: tenant, window: day")
    lines = (f"  - {{name: r{n}, {kinds[n % 3]}, limit: {{usd: 1000000}}}}" for n in range(count))
    return "rules:\n" + "\n".join(lines)


def growth_rows(rounds):
    def row(name, program, workload):
        _, added = added_microseconds({name: Pair(bare, program)}, workload, rounds)
        return [name, f"{added[name] / SCALED.get(workload, (0, 0, 1))[2]:,.0f}"]

    with Program() as bare:
        for count in (20, 200):
            with guarded_program(many_rules(count)) as program:
                yield row(f"{count} rules", program, "invoke")
        with guarded_program() as program:
            for workload in SCALED:
                yield row(workload, program, workload)


def memory_rows(calls):
    with guarded_program() as program:
        for _ in range(5):
            microseconds = program.run("invoke", calls // 5)
            yield [f"{program.calls:,}", f"{microseconds:,.0f}", f"{program.megabytes:,.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--calls", type=int, default=50_000, help="in the one long-lived process")
    options = parser.parse_args()
    print_table(["Start-up", "Bare, ms", "Added, ms", "Added, MB"], start_up_rows(options.rounds))
    print_table(["Growth", "µs of CPU added to a call"], growth_rows(options.rounds))
    print_table(
        ["Calls so far", "µs of CPU a call, in all", "Resident MB"], memory_rows(options.calls)
    )


if __name__ == "__main__":
    main()
