"""CPU that Spendfuse adds to a LangChain invocation, against the two fastest tracers.

    python -m tests.benchmarks.overhead

Each contender is a process of its own, paired with a bare one in the same environment. They take
turns, round after round, and a figure is the median of the pairs' differences. The peers export
to an OTLP sink with prompt capture off. Spendfuse prices, enforces three rules and sends every
call to a real collector, whose ledger is checked at the end.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.benchmarks.overhead_workloads import ON_A_FAKE, ON_REAL_CLIENTS, WORKLOADS
from tests.benchmarks.peers import (
    clean_environment,
    install,
    installed_version,
    peers_option,
    print_table,
)
from tests.support.collector import ProcessCollector
from tests.support.provider import Provider, Reply

RULES = """
rules:
  - {name: reply, per: call, limit: {output_tokens: 4000}}
  - {name: request, per: run, limit: {usd: 50, calls: 25}}
  - {name: tenant-daily, per: tenant, window: day, limit: {usd: 1000000}}
"""
# Package: the range of its versions, and its instrumentor.
PEERS = {
    "opentelemetry-instrumentation-genai-langchain": (
        ">=1.0b0",
        "opentelemetry.instrumentation.genai.langchain:LangChainInstrumentor",
    ),
    "opentelemetry-instrumentation-langchain": (
        "",
        "opentelemetry.instrumentation.langchain:LangchainInstrumentor",
    ),
}
NO_PROMPT_CAPTURE = {
    "TRACELOOP_TRACE_CONTENT": "false",
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "NO_CONTENT",
}


class Program:
    def __init__(self, python=sys.executable, *arguments, **variables):
        self.calls = 0
        self._process = subprocess.Popen(
            [python, "-m", "tests.benchmarks.overhead_program", *arguments],
            env=clean_environment(**NO_PROMPT_CAPTURE, **variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.communicate(timeout=60)

    def run(self, workload, times=None):
        """Microseconds of CPU an invocation. It also notes `.megabytes`."""
        _, usual_times, calls = WORKLOADS[workload]
        times = times or usual_times
        print(json.dumps([workload, times]), file=self._process.stdin, flush=True)
        seconds, self.megabytes = json.loads(self._process.stdout.readline())
        self.calls += times * calls
        return seconds / times * 1e6


@dataclass
class Pair:
    bare: Program
    instrumented: Program


class _SinkHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.spans += sum(len(scope.spans) for scope in resource.scope_spans)
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def otlp_sink():
    """`.env` points an exporter at it, and `.spans` counts what arrives."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _SinkHandler) as sink:
        sink.spans = 0
        sink.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{sink.server_port}"}
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        yield sink
        sink.shutdown()


@contextlib.contextmanager
def running_collector(rules=RULES):
    """A real collector, and the variables of a program that reports to it."""
    with tempfile.TemporaryDirectory() as folder, ProcessCollector(folder, rules) as collector:
        yield collector, collector.env | {"SPENDFUSE_HOME": f"{folder}/program"}


def check_ledger(collector, calls):
    total = collector.total()
    assert (total["calls"], total["refused"], total["unpriced"]) == (calls, 0, 0), (total, calls)


def added_microseconds(pairs, workload, rounds):
    """The median for bare LangChain, and the median that each pair's instrumented one adds."""
    bare, added = [], {name: [] for name in pairs}
    # The first round warms up.
    for _ in range(rounds + 1):
        for name, pair in pairs.items():
            bare.append(pair.bare.run(workload))
            added[name].append(pair.instrumented.run(workload) - bare[-1])
    medians = {name: statistics.median(figures[1:]) for name, figures in added.items()}
    return statistics.median(bare[len(pairs) :]), medians


def compare(pairs, peers, workloads, rounds):
    ours = [name for name in pairs if name not in peers]
    rows, ratios = [], {name: [] for name in ours}
    for workload in workloads:
        bare, added = added_microseconds(pairs, workload, rounds)
        fastest = min(added[name] for name in peers)
        cells = {name: f"{figure:,.0f}" for name, figure in added.items()}
        for name in ours:
            ratios[name].append(added[name] / fastest)
            cells[name] += f" ({ratios[name][-1]:.2f})"
        rows.append([workload, f"{bare:,.0f}", *cells.values()])
    # On a busy machine, noise can bring a difference below zero.
    means = {
        name: f"{statistics.geometric_mean(figures):.2f}" if min(figures) > 0 else "too noisy"
        for name, figures in ratios.items()
    }
    rows.append(["Geometric mean", "", *(means.get(name, "") for name in pairs)])
    print_table(["µs of CPU added (share of the faster peer's)", "Bare, in all", *pairs], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", action="append", choices=[*ON_A_FAKE, *ON_REAL_CLIENTS])
    peers_option(parser)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        provider = stack.enter_context(Provider(keeps_bodies=False))
        provider.always(Reply(tokens=200))
        collector, guarded = stack.enter_context(running_collector())
        pairs, sinks = {}, {}

        def program(*arguments, **variables):
            return stack.enter_context(Program(*arguments, PROVIDER_URL=provider.url, **variables))

        for package, (versions, instrumentor) in PEERS.items():
            python = install(options.peers, package + versions)
            name = f"{package} {installed_version(python, package)}"
            sinks[name] = sink = stack.enter_context(otlp_sink())
            traced = program(python, "--export", "--instrumentor", instrumentor, **sink.env)
            pairs[name] = Pair(program(python), traced)
        peers, bare = list(pairs), program()
        sinks["Spendfuse and an exporter"] = sink = stack.enter_context(otlp_sink())
        ours = {
            "Spendfuse": program(**guarded),
            "Spendfuse and an exporter": program(sys.executable, "--export", **guarded, **sink.env),
        }
        pairs |= {name: Pair(bare, instrumented) for name, instrumented in ours.items()}

        for group in (ON_A_FAKE, ON_REAL_CLIENTS):
            if workloads := [name for name in group if name in (options.only or group)]:
                compare(pairs, peers, workloads, options.rounds)
        check_ledger(collector, sum(instrumented.calls for instrumented in ours.values()))
        for name, sink in sinks.items():
            assert sink.spans >= pairs[name].instrumented.calls, f"{name} left calls untraced"


if __name__ == "__main__":
    main()
