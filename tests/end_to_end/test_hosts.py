"""One cap, an exact ledger and the kill switch, under the servers that people really use."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import httpx2
import pytest

from tests.end_to_end.programs.hosted_tasks import celery_app
from tests.support.collector import SPENDFUSE, wait_until
from tests.support.puppet import INSTRUMENT, NO_EXPORTERS

pytestmark = pytest.mark.slow

RULES = "rules: [{name: cap, per: tenant, limit: {usd: 0.10}}]"
PYTHON = (INSTRUMENT, sys.executable)


@pytest.fixture
def collector(start_collector):
    return start_collector(RULES)


@pytest.fixture
def env(collector, provider):
    return collector.env | NO_EXPORTERS | {"PROVIDER_URL": provider.url, "WARM_UP": "1"}


def check_cap_and_kill(ask, collector, provider):
    with ThreadPoolExecutor(4) as clients:
        outcomes = list(clients.map(ask, ["acme"] * 16))
        assert set(outcomes) == {"ok", "exhausted"}
        assert Decimal("0.075") <= provider.bill_usd <= Decimal("0.10")

        collector.admin.post("/v1/kills", json={"match": {"tenant": "globex"}})
        wait_until(lambda: everyone_has_applied(collector))
        assert set(clients.map(ask, ["globex"] * 8)) == {"killed"}
    assert ask("initech") == "ok"


def everyone_has_applied(collector):
    [kill] = collector.admin.get("/v1/kills").json()["rows"]
    return kill["applied"] == kill["processes"] > 0


def check_ledger_and_credit(collector, provider):
    wait_until(lambda: Decimal(collector.total()["usd"]) == provider.bill_usd, 20, "the ledger")
    assert collector.total()["calls"] == len(provider.requests)

    def held():
        return sum(Decimal(row["held"]) for row in collector.read.get("/v1/budgets").json()["rows"])

    wait_until(lambda: held() == 0, 20, "credit to come back")


@pytest.mark.parametrize(
    "server",
    [
        "gunicorn --preload --workers 2 --bind fd://{fd} hosted:wsgi",
        "uvicorn --workers 2 --lifespan off --fd {fd} hosted:asgi",
    ],
    ids=["gunicorn", "uvicorn"],
)
def test_web_workers(launch, env, collector, provider, server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        arguments = server.format(fd=fd).split()
        # gunicorn keeps a control socket in the home folder.
        env |= {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        host = launch(*PYTHON, "-m", *arguments, env=env, pass_fds=[fd], stdout=None, stderr=None)

    def ask(tenant):
        url = f"http://127.0.0.1:{port}/?{tenant}"
        return httpx2.get(url, timeout=90, trust_env=False, verify=False).text

    check_cap_and_kill(ask, collector, provider)
    host.terminate()
    assert host.wait(60) == 0
    check_ledger_and_credit(collector, provider)


def test_celery_workers(launch, env, collector, provider, tmp_path):
    app = celery_app(tmp_path)
    # Makes the tables, for which the worker and the clients would race.
    assert app.send_task("ask", ["acme"]).state == "PENDING"
    worker = ("-m", "celery", "-A", "hosted_tasks", "worker", "--concurrency", "2")
    env |= {"CELERY_FOLDER": str(tmp_path)}
    host = launch(*PYTHON, *worker, env=env, stdout=None, stderr=None)

    def ask(tenant):
        return app.send_task("ask", [tenant]).get(timeout=90, interval=0.05)

    check_cap_and_kill(ask, collector, provider)
    host.terminate()
    assert host.wait(60) == 0
    check_ledger_and_credit(collector, provider)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_that_terminates_its_workers_loses_no_call(launch, provider, tmp_path, method):
    (rules := tmp_path / "budget.yaml").write_text(RULES)
    env = {"PROVIDER_URL": provider.url}

    run = launch(*SPENDFUSE, "run", "--rules", rules, "python", "hosted_pool.py", method, env=env)

    printed, summary = run.communicate(timeout=110)
    assert (run.returncode, set(printed.split())) == (0, {"ok", "exhausted"}), summary
    assert Decimal("0.075") <= provider.bill_usd <= Decimal("0.10")
    assert f"on {len(provider.requests)} model calls" in summary
    assert f'"usd": "{provider.bill_usd.normalize()}' in subprocess.check_output(
        [*SPENDFUSE, "report", "--json"], text=True
    )


@pytest.mark.parametrize(
    ("argument", "status", "last_words"),
    [("handles", 7, "own handler\n"), ("default", -signal.SIGTERM, "")],
)
def test_a_hung_collector_holds_up_neither_a_signal_nor_the_exit(
    launch, start_collector, provider, argument, status, last_words
):
    collector = start_collector(RULES.replace("limit", "action: alert, limit"), process=True)
    env = collector.env | NO_EXPORTERS | {"PROVIDER_URL": provider.url}
    program = launch(*PYTHON, "hosted_signals.py", argument, env=env)
    assert program.stdout.readline() == "ok\n"
    collector.process.send_signal(signal.SIGSTOP)
    try:
        print(file=program.stdin, flush=True)
        assert program.stdout.readline() == "ok\n"

        program.terminate()

        # Generous for a loaded machine, and far below any time-out of a request.
        assert program.wait(8) == status
        assert program.stdout.read() == last_words
    finally:
        collector.process.send_signal(signal.SIGCONT)

    after = launch(*PYTHON, "hosted_signals.py", env=env)
    assert after.stdout.readline() == "ok\n"
    wait_until(lambda: collector.total()["calls"] == 3, what="the spool to be replayed")
