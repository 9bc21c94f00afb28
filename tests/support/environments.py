"""New Python environments, for installs of Spendfuse and for other projects' packages."""

import os
import subprocess
import sys

from uv import find_uv_bin

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "TRACELOOP_TELEMETRY": "false",
    "npm_config_update_notifier": "false",
}


def run(*command, env=None, cwd=None, status=0):
    """Run a command to its end, with no way to import from the checkout."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env = inherited | NO_TELEMETRY | (env or {})
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def uv(*arguments):
    return run(find_uv_bin(), *arguments)


def new_environment(folder, *requirements):
    """Gives its folder of commands."""
    uv("venv", "--python", sys.executable, folder)
    uv("pip", "install", "--python", folder, *requirements)
    return folder / "bin"
