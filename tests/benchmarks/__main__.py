"""Every benchmark in turn, at the sizes of docs/performance.md. It takes about half an hour.

python -m tests.benchmarks
"""

import subprocess
import sys

BENCHMARKS = (
    "caps",
    "overhead",
    "overhead_scaling --calls 1000000",
    "leases",
    "kill_latency --kills 100",
    "collector_cost",
    "collector_load --calls 2000000 --database postgres",
    "dashboard --calls 2000000 --database sqlite",
    "audit",
    "early_warnings",
)

failed = []
for benchmark in BENCHMARKS:
    print(f"\n## {benchmark}\n", flush=True)
    name, *arguments = benchmark.split()
    if subprocess.call([sys.executable, "-m", f"tests.benchmarks.{name}", *arguments]):
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
