"""Throwaway Postgres clusters from the system's `initdb`, and a database for each test."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncpg
import pytest

# initdb and pgbouncer refuse root.
RUN_AS = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}


def postgres_folder():
    """The folder of the newest initdb, or None."""
    if found := shutil.which("initdb"):
        return Path(found).resolve().parent
    packaged = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max((path.parent for path in packaged), key=lambda p: float(p.parent.name), default=None)


def require(present, reason):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def private_folder():
    """Outside pytest's folder, which `nobody` can't enter."""
    folder = Path(tempfile.mkdtemp(prefix="spendfuse-postgres-"))
    if RUN_AS:
        shutil.chown(folder, RUN_AS["user"])
    return folder


class Cluster:
    """`with Cluster() as cluster`. Benchmarks ask for `durable`, which leaves fsync on."""

    def __init__(self, durable=False):
        self.port = free_port()
        self.folder = private_folder()
        self._options = f"-p {self.port} -k {self.folder} -c listen_addresses=127.0.0.1 -N 200"
        self._options += "" if durable else " -c fsync=off -c full_page_writes=off"

    def __enter__(self):
        self._run("initdb", "-U", "spendfuse", "-A", "trust", "-E", "UTF8", "--locale=C", "-N")
        self.start()
        return self

    def __exit__(self, *error):
        with contextlib.suppress(subprocess.CalledProcessError):
            self.stop()
        shutil.rmtree(self.folder)

    def _run(self, program, *arguments):
        command = [postgres_folder() / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, check=True, capture_output=True, **RUN_AS)

    def start(self):
        self._run("pg_ctl", "start", "-w", "-l", self.folder / "log", "-o", self._options)

    def stop(self):
        """As in a crash: connections break, and the next start recovers."""
        self._run("pg_ctl", "stop", "-w", "-m", "immediate")

    def restart(self):
        self.stop()
        self.start()

    @property
    def pid(self):
        return int((self.folder / "data/postmaster.pid").read_text().split()[0])

    def log(self):
        return (self.folder / "log").read_text()

    def url(self, database="postgres"):
        return f"postgres://spendfuse@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        """The URL of a new, empty database."""
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        self.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def execute(self, sql, url=None):
        async def execute():
            connection = await asyncpg.connect(url or self.url())
            await connection.execute(sql)
            await connection.close()

        # In a thread, since the caller may have an event loop running.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, execute()).result()


@contextlib.contextmanager
def _cluster():
    require(postgres_folder(), "Postgres is not installed (no initdb)")
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def postgres():
    """The cluster that a run shares. Never stop it."""
    with _cluster() as cluster:
        yield cluster


@pytest.fixture
def restartable_postgres():
    """A cluster of the test's own, to stop and start."""
    with _cluster() as cluster:
        yield cluster


@pytest.fixture
def postgres_url(postgres):
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'spendfuse.db'}"


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    """An empty database of each kind."""
    return request.getfixturevalue(f"{request.param}_url")
