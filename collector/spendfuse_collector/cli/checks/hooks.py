"""Whether a program of this environment would be guarded. Tried in a process of its own."""

import json
import operator
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from spendfuse_collector.cli.checks.verdicts import Verdict

_UPGRADE = "Upgrade Spendfuse, or go back to the version of that library which last worked."


def check_hooks() -> list[Verdict]:
    with tempfile.TemporaryDirectory() as folder:
        rules, found = Path(folder, "rules.yaml"), Path(folder, "found.json")
        rules.touch()
        probe = subprocess.run(
            [sys.executable, "-P", "-m", __name__, str(found)],
            env=os.environ | {"SPENDFUSE_RULES": str(rules), "SPENDFUSE_URL": ""},
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if probe.returncode == 0:
            return [Verdict(*verdict) for verdict in json.loads(found.read_bytes())]
    last_line = probe.stderr.strip().rpartition("\n")[2]
    cure = "Run `pip check`, and reinstall the packages that it names."
    return [Verdict("fault", "hooks", f"LangChain can't be loaded: {last_line}", cure)]


def _probe() -> Iterator[Verdict]:
    import_module("langchain_core")
    from spendfuse import runtime
    from spendfuse.langchain import hooks

    if runtime.active is None:
        yield Verdict(
            "fault",
            "hooks",
            "spendfuse.pth is not loaded, so a program runs unguarded if "
            "opentelemetry-instrument is left out or fails",
            "Install Spendfuse into the environment itself (not with --target or PYTHONPATH).",
        )
        hooks.install()
    checked = hooks.check_hooks()
    problems = [f"{problem}; it is for {purpose}" for _, purpose, problem in checked if problem]
    problems += _provider_problems()
    for problem in problems:
        yield Verdict("fault", "hooks", problem, _UPGRADE)
    if not problems:
        yield Verdict("ok", "hooks", f"all in place, on langchain-core {version('langchain-core')}")


def _provider_problems() -> Iterator[str]:
    from spendfuse.providers.hooks import HOOKS

    for name, attributes in HOOKS.items():
        try:
            module = import_module(name)
        except ImportError:
            continue  # a client that this environment doesn't use
        for attribute in attributes:
            try:
                operator.attrgetter(attribute)(module)
            except AttributeError:
                yield f"{name}.{attribute} is missing; it is for counting an SDK's own requests"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(list(_probe())), encoding="utf-8")
