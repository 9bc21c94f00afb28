"""Starts the command of `spendfuse run` under opentelemetry-instrument, and passes signals on."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType

import click

from spendfuse_collector.cli.output import safe_text

# What the console script does. By its name it might not be on PATH, or be another environment's.
_INSTRUMENT = "from opentelemetry.instrumentation.auto_instrumentation import run; run()"
_HAS_SPENDFUSE = "import importlib.util as u; raise SystemExit(not u.find_spec('spendfuse'))"
_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_TYPED_SIGNALS = ("SIGINT", "SIGQUIT")


class CannotRun(click.ClickException):
    exit_code = 127  # as a shell's


def prepare(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The arguments to execute, and their environment but for the collector's address."""
    environment = dict(os.environ)
    environment.pop("SPENDFUSE_RULES", None)
    environment["PATH"] = _search_path(environment.get("PATH", os.defpath))
    environment |= _silenced_exporters(environment)
    name, *rest = arguments
    program = shutil.which(name, path=environment["PATH"])
    if program is None:
        problem = "it is not executable" if Path(name).exists() else "there is no such command"
        cure = f"; try: spendfuse run -- python {name}" if name.endswith(".py") else ""
        raise CannotRun(safe_text(f"can't run {name}: {problem}{cure}"))
    if re.fullmatch(r"python[\d.]*", Path(program).name) and not _has_spendfuse(program):
        raise CannotRun(
            safe_text(f"{program} would run unguarded: install spendfuse in its environment")
        )
    return [sys.executable, "-P", "-c", _INSTRUMENT, program, *rest], environment


def exit_status(child: subprocess.Popen[bytes]) -> int:
    """As a shell reports it: 128 and the signal's number, if one ended it."""
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


@contextlib.contextmanager
def started(
    arguments: Sequence[str], environment: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Within the block, the signals that this process gets are the child's."""
    children: list[subprocess.Popen[bytes]] = []
    early: list[int] = []

    def pass_on(number: int, frame: FrameType | None) -> None:
        if not children:
            early.append(number)
        # A terminal has sent Ctrl-C to the child too, and a second one aborts its clean-up.
        elif not (signal.Signals(number).name in _TYPED_SIGNALS and _in_foreground()):
            children[0].send_signal(number)

    numbers = [number for number in signal.Signals if number.name in _SIGNALS]
    # What nohup has set to be ignored stays so, for the child too.
    before = {
        n: signal.signal(n, pass_on) for n in numbers if signal.getsignal(n) != signal.SIG_IGN
    }
    try:
        # Descriptors that the shell handed down, as for <(...), are the child's. Ours are closed.
        children.append(subprocess.Popen(arguments, env=environment, close_fds=False))
        for number in early:
            children[0].send_signal(number)
        yield children[0]
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _search_path(path: str) -> str:
    """Puts this environment's commands first, unless PATH's own Python can be guarded."""
    scripts = sysconfig.get_path("scripts")
    python = shutil.which("python", path=path) or shutil.which("python3", path=path)
    return os.pathsep.join(
        (path, scripts) if python and _has_spendfuse(python) else (scripts, path)
    )


def _has_spendfuse(python: str) -> bool:
    ours = Path(sys.executable)
    if Path(python).parent == ours.parent and ours.samefile(python):
        return True
    probe = subprocess.run(
        [python, "-c", _HAS_SPENDFUSE], stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    return probe.returncode == 0


def _silenced_exporters(environment: Mapping[str, str]) -> dict[str, str]:
    """OpenTelemetry's distro exports to localhost unasked, and waits and complains at exit."""
    silenced = {}
    for kind in ("TRACES", "METRICS", "LOGS"):
        asking = [f"OTEL_{kind}_EXPORTER"] + [
            f"OTEL_EXPORTER_OTLP_{scope}{setting}"
            for scope in ("", f"{kind}_")
            for setting in ("ENDPOINT", "PROTOCOL")
        ]
        if not any(environment.get(name) for name in asking):
            silenced[f"OTEL_{kind}_EXPORTER"] = "none"
    return silenced
