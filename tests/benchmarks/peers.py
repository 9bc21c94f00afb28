"""Installs a peer by name into an environment of its own, beside the same LangChain as ours."""

import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.support.programs import ROOT

_SHARED_PACKAGES = (
    "langchain",
    "langchain-core",
    "langgraph",
    "langchain-openai",
    "langchain-anthropic",
    "openai",
    "anthropic",
    "pydantic",
    "opentelemetry-sdk",
    "opentelemetry-exporter-otlp-proto-http",
)
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "TRACELOOP_TELEMETRY": "false",
}


def peers_option(parser):
    default = Path(tempfile.gettempdir()) / f"spendfuse-peers-{os.getuid()}"
    parser.add_argument("--peers", type=Path, default=default, help="keeps the peers' environments")


def install(folder, package):
    """The environment's Python. Needs uv. `package` is a name, perhaps with a version."""
    home = folder / package.partition("=")[0].rstrip("<>")
    python = str(home / "bin/python")
    pinned = [f"{name}=={version(name)}" for name in _SHARED_PACKAGES]
    subprocess.run(["uv", "venv", "-q", "--allow-existing", "-p", sys.executable, home], check=True)
    subprocess.run(
        ["uv", "pip", "install", "-q", "--compile-bytecode", "-p", python, *pinned, package],
        check=True,
    )
    return python


def installed_version(python, package):
    source = f"from importlib.metadata import version; print(version({package!r}))"
    return subprocess.check_output([python, "-c", source], text=True).strip()


def clean_environment(**variables):
    """None of the caller's keys or settings, so that no peer can report to an account."""
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ}
    return kept | _NO_TELEMETRY | {"PYTHONPATH": str(ROOT)} | variables


def print_table(headings, rows):
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()
