import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture
def launch():
    """Starts a process in the folder of programs. What is left of it is killed after the test."""
    started = []

    def start(*arguments, env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [str(argument) for argument in arguments],
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"} | (env or {}),
            cwd=PROGRAMS,
            text=True,
            start_new_session=True,
            **pipes | options,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
