"""Who holds a cap of $0.10, by the provider's own bill, with the real `ChatOpenAI`.

    python -m tests.benchmarks.caps

A call costs $0.015 and sets no output limit. The program goes on trying after a refusal: 20 calls
in turn, 32 at once, 20 in each of 4 processes, or one stream of 50,000 tokens.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.caps_program import CAP_USD
from tests.benchmarks.peers import (
    clean_environment,
    install,
    installed_version,
    peers_option,
    print_table,
)
from tests.support.collector import SPENDFUSE
from tests.support.provider import Provider, Reply

_CALL = Reply(delay_seconds=0.2)
# Heading: the program's shape, how many processes run it, and the provider's answer.
SCENARIOS = {
    "Loop": ("loop", 1, _CALL),
    "32 at once": ("at_once", 1, _CALL),
    "4 processes": ("loop", 4, _CALL),
    "Runaway stream": ("stream", 1, Reply(tokens=50_000, chunk_seconds=0.002)),
}
# The guard in caps_program: its name, its package if it needs one, and the code that it takes.
CONTENDERS = {
    "no_guard": ("No guard", None, ""),
    "call_limit": ("LangChain's `ModelCallLimitMiddleware`, 6 calls", None, "some"),
    "agentguard": ("{}", "agentguard47", "some"),
    "floe_callback": ("{}, callback", "floe-guard", "some"),
    "floe_wired": ("{}, wired around each call", "floe-guard", "every call"),
    "spendfuse": ("Spendfuse", None, "none"),
}


def bill(python, guard, shape, processes, reply):
    with Provider(keeps_bodies=False) as provider, tempfile.TemporaryDirectory() as folder:
        provider.always(reply)
        command = [
            python,
            "-m",
            "tests.benchmarks.caps_program",
            guard,
            shape,
            provider.url,
            folder,
        ]
        if guard == "spendfuse":
            rules = Path(folder, "budget.yaml")
            rules.write_text(f"rules: [{{name: cap, limit: {{usd: {CAP_USD}}}}}]")
            command = [*SPENDFUSE, "run", "--rules", rules, "--", *command]
        with Path(folder, "output").open("w+") as output:
            env = clean_environment(SPENDFUSE_HOME=folder)
            programs = [
                subprocess.Popen(command, env=env, cwd=folder, stdout=output, stderr=output)
                for _ in range(processes)
            ]
            crashed = sum(program.wait() != 0 for program in programs)
            if crashed:
                output.seek(0)
                print(f"{guard}, {shape}:", *output.readlines()[-1:], file=sys.stderr)
        provider.wait_until_idle()
        return f"{provider.bill_usd:.3f}" + (" (crashes)" if crashed else "")


def rows(guards, peers_folder):
    for guard in guards:
        name, package, changes = CONTENDERS[guard]
        python = install(peers_folder, package) if package else sys.executable
        if package:
            name = name.format(f"{package} {installed_version(python, package)}")
        yield [name, *(bill(python, guard, *scenario) for scenario in SCENARIOS.values()), changes]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", action="append", choices=CONTENDERS)
    peers_option(parser)
    options = parser.parse_args()
    headings = ["Dollars billed", *SCENARIOS, "Code changes"]
    print_table(headings, list(rows(options.only or CONTENDERS, options.peers)))


if __name__ == "__main__":
    main()
