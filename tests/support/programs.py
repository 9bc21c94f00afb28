"""Runs LangChain programs under Spendfuse: in the test's own process, or in a new one."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

ROOT = Path(__file__).parents[2]
OPENTELEMETRY_INSTRUMENT = str(Path(sys.executable).parent / "opentelemetry-instrument")


class Spans:
    def __init__(self):
        self._exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))

    def all(self):
        return list(self._exporter.get_finished_spans())

    def calls(self):
        """The attributes of each model span."""
        found = (dict(span.attributes) for span in self.all())
        return [attributes for attributes in found if "spendfuse.cost.source" in attributes]

    def of(self, attribute):
        return [call.get(attribute) for call in self.calls()]

    def nano_usd(self):
        return sum(call.get("spendfuse.cost.nano_usd", 0) for call in self.calls())

    def clear(self):
        self._exporter.clear()


@pytest.fixture
def guarded(tmp_path, monkeypatch):
    """`guarded(rules_text)` or `guarded(env=collector.env)` instruments this process."""
    from spendfuse import SpendfuseInstrumentor, runtime, startup

    def instrument(rules_text=None, env=None, **options):
        startup.stop()
        if rules_text is not None:
            path = tmp_path / "budget.yaml"
            path.write_text(textwrap.dedent(rules_text))
            monkeypatch.setenv("SPENDFUSE_RULES", str(path))
        for name, value in (env or {}).items():
            monkeypatch.setenv(name, value)
        spans = Spans()
        SpendfuseInstrumentor().instrument(**{"tracer_provider": spans.provider, **options})
        spans.guard = runtime.active.guard
        return spans

    yield instrument
    startup.stop()


def program_environment(env=None):
    return {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}


def run_program(source, env=None, *, launcher=(), timeout=90):
    """Run Python source to its end. It can import `tests.support`."""
    return subprocess.run(
        [*launcher, sys.executable, "-c", textwrap.dedent(source)],
        env=program_environment(env),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
