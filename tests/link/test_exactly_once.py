"""Every call reaches the ledger once, however its process ends."""

import signal
import socket
import time
from decimal import Decimal

import pytest

import spendfuse
from tests.support.collector import wait_until
from tests.support.fleet import budget, ledger_usd
from tests.support.programs import run_program
from tests.support.provider import Reply

RULES = "rules: [{name: company, window: month, limit: {usd: 1000}}]"
PRELUDE = """
import os, signal, time, httpx2, spendfuse
from tests.support.provider_clients import chat_model
spendfuse.SpendfuseInstrumentor().instrument()
def call(_=None):
    with httpx2.Client(verify=False) as own:  # the SDK's shared one doesn't survive a fork
        chat_model(os.environ["PROVIDER"], "openai", http_client=own).invoke("hi")
"""


@pytest.fixture
def collector(start_collector):
    return start_collector(RULES)


@pytest.fixture
def run(collector, provider):
    def run(source, **env):
        return run_program(PRELUDE + source, collector.env | {"PROVIDER": provider.url} | env)

    return run


def assert_settled(collector, provider, calls):
    assert collector.total()["calls"] == len(provider.requests) == calls
    row = budget(collector, "company")
    assert (ledger_usd(collector), row["spent"], row["held"]) == (provider.bill_usd,) * 2 + (0,)


@pytest.mark.slow
def test_sigterm_delivers_and_still_ends_the_process(run, collector, provider):
    ended = run("call(); call(); os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)")
    assert ended.returncode == -signal.SIGTERM
    assert "spendfuse" not in ended.stderr
    collector.restart()
    assert_settled(collector, provider, 2)


@pytest.mark.slow
def test_a_program_s_own_handler_keeps_working_also_if_it_passes_the_signal_on(
    run, collector, provider
):
    ended = run("""
call()
def handle(*arguments):
    print("handled")
    if callable(before):
        before(*arguments)
before = signal.signal(signal.SIGTERM, handle)
signal.raise_signal(signal.SIGTERM)
call()
""")
    assert (ended.returncode, ended.stdout) == (0, "handled\n")
    assert_settled(collector, provider, 2)


@pytest.mark.slow
def test_a_program_finds_the_default_and_may_end_itself_by_it(run, collector, provider):
    ended = run("""
call()
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
def handle(*arguments):
    if callable(before):
        return before(*arguments)
    signal.signal(signal.SIGTERM, before)
    os.kill(os.getpid(), signal.SIGTERM)
before = signal.signal(signal.SIGTERM, handle)
signal.raise_signal(signal.SIGTERM)
time.sleep(20)
""")
    assert ended.returncode == -signal.SIGTERM
    assert_settled(collector, provider, 1)


@pytest.mark.slow
def test_sigterm_amid_calls_writes_off_those_in_flight(start_workers, collector, provider):
    provider.always(Reply(delay_seconds=0.05))
    [worker] = start_workers(collector)
    worker.order(calls=1000, threads=4)
    provider.wait_for_requests(20)
    worker.process.terminate()
    assert worker.process.wait(30) == -signal.SIGTERM
    provider.wait_until_idle()
    assert abs(collector.total()["calls"] - len(provider.requests)) <= 4
    row = budget(collector, "company")
    assert provider.bill_usd <= row["spent"] + row["held"] <= provider.bill_usd + Decimal("0.7")


@pytest.mark.slow
def test_after_kill_9_a_live_sibling_replays_the_spool(run, collector, provider, guarded):
    ended = run("call(); call(); call(); os.kill(os.getpid(), signal.SIGKILL)")
    assert ended.returncode == -signal.SIGKILL
    guarded(env=collector.env)
    wait_until(lambda: budget(collector, "company")["held"] == 0)
    assert_settled(collector, provider, 3)


@pytest.mark.slow
def test_forked_children_deliver_their_own_calls_and_not_their_parent_s(run, collector, provider):
    ended = run("""
import multiprocessing
forking = multiprocessing.get_context("fork")
call()
with forking.Pool(2) as pool:  # which ends its workers with SIGTERM
    pool.map(call, range(6))
child = forking.Process(target=call)
child.start(); child.join()
if (pid := os.fork()) == 0:
    call()
    os._exit(0 if spendfuse.flush() else 1)
assert os.waitpid(pid, 0)[1] == 0
sleeper = forking.Process(target=time.sleep, args=(60,))
sleeper.start(); sleeper.terminate(); sleeper.join()
assert sleeper.exitcode == -signal.SIGTERM
call()
""")
    assert ended.returncode == 0, ended.stderr
    assert_settled(collector, provider, 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.1"},
        {"OTEL_SDK_DISABLED": "true"},
    ],
    ids=["10% sampling", "SDK disabled"],
)
def test_the_program_s_tracing_settings_lose_no_call(run, collector, provider, env):
    source = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
trace.set_tracer_provider(TracerProvider())
for _ in range(30): call()
"""
    assert run(source, **env).returncode == 0
    assert_settled(collector, provider, 30)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_burst_of_50_000_calls(start_collector):
    collector = start_collector("rules: [{name: all, limit: {calls: 1000000}}]")
    source = """
from langchain_core.language_models import FakeListChatModel
model = FakeListChatModel(responses=["hello"])
for _ in range(50_000): model.invoke("hi")
assert spendfuse.flush(120)
"""
    assert run_program(PRELUDE + source, collector.env, timeout=280).returncode == 0
    row = budget(collector, "all", "calls")
    assert (collector.total()["calls"], row["spent"], row["held"]) == (50_000, 50_000, 0)


@pytest.mark.parametrize("seconds", [0.5, pytest.param(60, marks=pytest.mark.slow)])
def test_an_outage_blocks_no_call_under_alert_rules_and_loses_none(join, provider, seconds):
    collector = join("rules: [{name: watch, limit: {usd: 0.01}, action: alert}]")
    model = provider.chat()
    model.invoke("hi")
    collector.stop()
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        model.invoke("hi")
        assert not collector.guard.waiters()
        time.sleep(seconds / 100)
    assert not spendfuse.flush(0.1)
    collector.start()
    wait_until(lambda: collector.total()["calls"] == len(provider.requests))
    assert ledger_usd(collector) == budget(collector, "watch")["spent"] == provider.bill_usd


@pytest.mark.slow
def test_under_gevent_a_subprocess_runs_none_of_the_program(collector, provider):
    pytest.importorskip("gevent")
    source = f"""
from gevent import monkey, spawn
monkey.patch_all()
{PRELUDE}
import subprocess
call()
pending = spawn(os.write, 1, b"once")
subprocess.run(["true"], check=True)
pending.join()
"""
    ended = run_program(source, collector.env | {"PROVIDER": provider.url})
    assert (ended.returncode, ended.stdout) == (0, "once")
    assert "Traceback" not in ended.stderr
    assert_settled(collector, provider, 1)


@pytest.mark.slow
def test_a_collector_that_hangs_doesn_t_hold_up_exit(join, provider, guarded):
    collector = join(RULES)
    provider.chat().invoke("hi")
    collector.stop()
    with socket.create_server(("127.0.0.1", collector.port)):  # accepts, and never answers
        began = time.monotonic()
        collector.guard.fleet.close()
        assert time.monotonic() - began < 4  # shorter than any request's own time-out
    collector.start()
    collector.guard.fleet._spool.let_go()  # as the end of its process would
    guarded(env=collector.env)
    wait_until(lambda: budget(collector, "company")["held"] == 0)
    assert_settled(collector, provider, 1)
