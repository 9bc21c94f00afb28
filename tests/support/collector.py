"""Real collectors for tests: in a thread of this process, or as `spendfuse serve`."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import httpx2
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spendfuse_collector.store.database import Database, sqlite_url
from spendfuse_collector.tokens import Tokens
from tests.support.postgres import free_port
from tests.support.spans import export_request

TOKENS = {"app": "test-app-token", "read": "test-read-token", "admin": "test-admin-token"}
TOKEN_VARIABLES = {f"SPENDFUSE_{role.upper()}_TOKEN": token for role, token in TOKENS.items()}
PROTOBUF = {"content-type": "application/x-protobuf"}
SPENDFUSE = [sys.executable, "-m", "spendfuse_collector"]


def wait_until(condition, timeout_seconds=60, what="the condition"):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


class RunningCollector:
    """`.app`, `.read`, `.admin` and `.anonymous` are HTTP clients; `.env` is for a program."""

    tokens = TOKENS

    def __init__(self, folder, rules_text=None, database_url=None, port=0):
        self.home = Path(folder)
        self.home.mkdir(parents=True, exist_ok=True)
        self.database_url = database_url or sqlite_url(self.home)
        self.rules_path = None if rules_text is None else self.home / "budget.yaml"
        if rules_text is not None:
            self.write_rules(rules_text)
        self.port = port

    def __enter__(self):
        self.start()
        self.anonymous = self.client()
        self.app, self.read, self.admin = map(self.client, TOKENS.values())
        return self

    def __exit__(self, *error):
        for client in (self.anonymous, self.app, self.read, self.admin):
            client.close()
        self.stop()

    def client(self, token=None):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        return httpx2.Client(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False
        )

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def env(self):
        return {"SPENDFUSE_URL": self.url, "SPENDFUSE_APP_TOKEN": TOKENS["app"]}

    @property
    def cli_env(self):
        return {"SPENDFUSE_URL": self.url, **TOKEN_VARIABLES}

    def write_rules(self, text):
        draft = self.home / "draft.yaml"
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.rules_path)

    def restart(self):
        """On the same port and database."""
        self.stop()
        self.start()

    def export(self, spans, service="app", resource=None):
        """Send spans, and return the answer's `partial_success`."""
        body = export_request(spans, service, resource).SerializeToString()
        response = self.app.post("/v1/traces", content=body, headers=PROTOBUF)
        assert response.status_code == 200, response.content
        return ExportTraceServiceResponse.FromString(response.content).partial_success

    def send(self, *spans, service="app"):
        """Send spans, all of which must be accepted."""
        answer = self.export(spans, service)
        assert not answer.rejected_spans, answer.error_message

    def spend(self, **params):
        response = self.read.get("/v1/spend", params=params)
        assert response.status_code == 200, response.text
        return response.json()["rows"]

    def total(self, **params):
        [row] = self.spend(**params)
        return row


class ThreadCollector(RunningCollector):
    """`.collector` is the live `Collector`; `.run(coroutine)` runs on its event loop."""

    _thread = None

    def start(self):
        from spendfuse_collector.api.server import bind, serving
        from spendfuse_collector.service import Collector

        started = Future()

        async def serve():
            self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            tokens = Tokens(**{role: (token,) for role, token in TOKENS.items()})
            try:
                async with Database(self.database_url) as db:
                    self.collector = Collector(db, tokens, self.rules_path)
                    with bind("127.0.0.1", self.port) as listener:
                        self.port = listener.getsockname()[1]
                        async with serving(self.collector, listener):
                            started.set_result(None)
                            await self._stop.wait()
            except Exception as error:
                if started.done():
                    raise
                started.set_exception(error)

        thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
        thread.start()
        started.result(60)
        self._thread = thread

    def stop(self):
        if self._thread:
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join(60)
            assert not self._thread.is_alive(), "the collector did not stop"
            self._thread = None

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def db_read(self, work, *args, **kwargs):
        return self.run(self.collector.db.read(work, *args, **kwargs))

    def db_write(self, work, *args, **kwargs):
        return self.run(self.collector.db.write(work, *args, **kwargs))


class ProcessCollector(RunningCollector):
    """`.process` is the `Popen`; `.output()` is all that it has printed."""

    def __init__(self, *args, env=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.port = self.port or free_port()
        self._env = env or {}

    def launch(self):
        rules = ["--rules", self.rules_path] if self.rules_path else []
        env = {name: v for name, v in os.environ.items() if not name.startswith("SPENDFUSE_")}
        env |= {"SPENDFUSE_HOME": str(self.home), "SPENDFUSE_DATABASE_URL": self.database_url}
        with (self.home / "output").open("a") as output:
            self.process = subprocess.Popen(
                [*SPENDFUSE, "serve", "--port", str(self.port), *rules],
                env=env | TOKEN_VARIABLES | self._env,
                stdout=output,
                stderr=output,
            )

    def start(self):
        self.launch()
        try:
            wait_until(self._is_ready, what="the collector to start")
        except BaseException:
            self.kill()
            raise

    def _is_ready(self):
        assert self.process.poll() is None, self.output()
        with contextlib.suppress(httpx2.TransportError), self.client() as client:
            return client.get("/readyz").status_code == 200

    def output(self):
        return (self.home / "output").read_text()

    def kill(self):
        """kill -9. `start()` brings it back."""
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.kill()


@pytest.fixture
def start_collector(tmp_path_factory, request):
    """`start_collector(rules_text=None, database_url=None, process=False, port=0, env=None)`.

    Without `database_url` it gets a SQLite file of its own. Give two the same for replicas.
    """
    # Set up first, so that the collectors stop before their database goes.
    for name in ("database_url", "postgres_url", "restartable_postgres"):
        if name in request.fixturenames:
            request.getfixturevalue(name)
    with contextlib.ExitStack() as running:

        def start(rules_text=None, database_url=None, *, process=False, **options):
            kind = ProcessCollector if process else ThreadCollector
            folder = tmp_path_factory.mktemp("collector")
            return running.enter_context(kind(folder, rules_text, database_url, **options))

        yield start


@pytest.fixture
async def db(database_url):
    """An open, migrated `Database` of each kind, for async tests of work functions."""
    async with Database(database_url) as database:
        yield database
