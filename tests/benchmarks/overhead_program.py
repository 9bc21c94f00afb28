"""The program under test. It runs in a peer's environment too, so it imports little of ours.

    python -m tests.benchmarks.overhead_program [--export] [--instrumentor MODULE:CLASS]

Each line of input, a workload and a count, gets one line back: the CPU seconds that this process
took for it, its other threads and a final flush included, and its resident megabytes.
"""

import argparse
import asyncio
import gc
import json
import os
import pkgutil
import sys
import time
from functools import cache
from pathlib import Path


def start_exporting():
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    tracing = TracerProvider()
    # The stock queue drops spans in a burst, and a dropped span costs nothing to export.
    tracing.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), max_queue_size=100_000))
    trace.set_tracer_provider(tracing)
    return tracing.force_flush


def resident_megabytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--export", action="store_true")
    parser.add_argument("--instrumentor")
    options = parser.parse_args()
    flushes = [start_exporting()] if options.export else []
    if options.instrumentor:
        pkgutil.resolve_name(options.instrumentor)().instrument()

    # With SPENDFUSE_URL set, importing LangChain starts Spendfuse, as it does for users.
    from tests.benchmarks.overhead_workloads import WORKLOADS, repeat

    if "SPENDFUSE_URL" in os.environ:
        import spendfuse

        flushes.append(lambda: spendfuse.flush(120))
    build = cache(lambda name: WORKLOADS[name][0]())
    with asyncio.Runner() as runner:
        for line in sys.stdin:
            name, times = json.loads(line)
            invocation = build(name)
            # Or one pass over all that was imported would land in some rounds, and swamp them.
            gc.collect()
            gc.freeze()
            began = time.process_time()
            repeat(invocation, times, runner)
            assert all(flush() for flush in flushes)
            print(json.dumps([time.process_time() - began, resident_megabytes()]), flush=True)


if __name__ == "__main__":
    main()
