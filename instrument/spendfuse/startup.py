"""Wires the guard, the link and the hooks together, from the environment."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from spendfuse import faults, kill_handlers, runtime
from spendfuse.errors import ConfigurationError
from spendfuse.guard.guard import Guard
from spendfuse.langchain import hooks
from spendfuse.rules.model import RuleSet
from spendfuse.runtime import Runtime, variable_is_set
from spendfuse.settings import Settings
from spendfuse.telemetry.metrics import Metrics
from spendfuse.telemetry.spans import Spans

if TYPE_CHECKING:
    from pathlib import Path

    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

_lock = threading.RLock()


def start(
    tracer_provider: TracerProvider | None = None, meter_provider: MeterProvider | None = None
) -> Runtime:
    """Switch Spendfuse on, once. A later call only changes the providers that it is given."""
    with _lock:
        program = runtime.active
        if program is None:
            program = runtime.active = Runtime(Guard(), Spans(), Metrics(), on_variable=start)
            _configure(program)
            hooks.install()
        elif not program.must_guard and variable_is_set():
            _configure(program)
        if tracer_provider is not None:
            program.spans = Spans(tracer_provider)
        if meter_provider is not None:
            program.metrics = Metrics(meter_provider)
        return program


def stop() -> None:
    with _lock:
        program, runtime.active = runtime.active, None
    if program is not None and program.guard.fleet is not None:
        program.guard.fleet.close()


def _configure(program: Runtime) -> None:
    program.guard.rules_known = False  # calls in other threads wait from here on
    program.must_guard = variable_is_set()
    try:
        _apply_settings(program)
    except ConfigurationError as error:
        program.fail(str(error))
    except Exception as error:
        faults.report("starting")
        if program.must_guard:
            program.fail(f"could not start ({type(error).__name__})")


def _apply_settings(program: Runtime) -> None:
    settings, guard = Settings.from_environment(), program.guard
    program.service, program.offline_allow = settings.service, settings.offline_allow
    guard.on_kills = kill_handlers.tell
    if settings.url is not None:
        from spendfuse.link.link import Link

        guard.fleet = link = Link(guard, settings)
        link.start()
    else:
        guard.set_rules(_local_rules(settings.rules_path) if settings.rules_path else RuleSet())


def _local_rules(path: Path) -> RuleSet:
    from spendfuse.rules.loader import load_rules
    from spendfuse.rules.problems import RulesError

    try:
        rules = load_rules(path)
    except RulesError as error:
        raise ConfigurationError(str(error)) from None
    if shared := [rule.name for rule in rules.rules if not rule.is_local]:
        raise ConfigurationError(
            f"{path}: shared rules need a collector ({', '.join(shared)}). Use "
            f"`spendfuse run --rules {path} -- python app.py`, or `spendfuse serve` and "
            "SPENDFUSE_URL. SPENDFUSE_RULES holds only rules per call, run or process."
        )
    if rules == RuleSet():
        faults.warn_once("no rules", f"{path} holds no rules, so nothing is limited")
    return rules
