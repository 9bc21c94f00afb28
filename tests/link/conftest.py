import pytest

from tests.support.fleet import Worker


@pytest.fixture
def start_workers(provider):
    """`start_workers(collector, ...)`: one for each collector given, ready to call."""
    workers = []

    def start(*collectors, env=None):
        new = [Worker(provider, collector, env) for collector in collectors]
        workers.extend(new)
        for worker in new:
            worker.do(calls=0)
        return new

    yield start
    for worker in workers:
        worker.kill()


@pytest.fixture
def join(start_collector, guarded):
    """`join(rules_text)` starts a collector and makes this process one of its programs."""

    def start(rules_text, env=None):
        collector = start_collector(rules_text)
        collector.guard = guarded(env=collector.env | (env or {})).guard
        return collector

    return start
