"""Spendfuse as users get it: built, and installed in new environments outside the checkout."""

import json
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.environments import new_environment, run, uv
from tests.support.postgres import require
from tests.support.programs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TWENTY_CALLS = ROOT / "tests/end_to_end/programs/twenty_calls.py"
STOPPED = 3  # its exit status after a refusal


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", ROOT, "--out-dir", folder)  # the sdist, and the wheel from that
    [path] = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def plain_install(wheel, tmp_path_factory):
    return new_environment(tmp_path_factory.mktemp("plain"), wheel, "langchain-openai")


@pytest.fixture
def from_wheel(wheel, tmp_path):
    return new_environment(tmp_path / "venv", f"{wheel}[collector]", "langchain-openai")


@pytest.fixture
def from_git_url(tmp_path):
    """The last commit, by pip."""
    require((ROOT / ".git").exists(), "this is not a git checkout")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    requirement = f"spendfuse[collector] @ git+file://localhost{ROOT.as_uri()[len('file://') :]}"
    run(tmp_path / "venv/bin/pip", "install", "--no-compile", requirement, "langchain-openai")
    return tmp_path / "venv/bin"


@pytest.fixture
def rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "budget.yaml").write_text("rules: [{name: request, per: run, limit: {usd: 0.10}}]")
    return "budget.yaml"


def test_the_wheel_holds_every_source_file_the_migrations_and_the_start_up_hook(wheel):
    homes = {
        "instrument": "",
        "collector": "",
        "alembic": "spendfuse_collector/migrations/",
    }
    expected = {
        f"{home}{path.relative_to(ROOT / folder)}"
        for folder, home in homes.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }

    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}

    assert packed == expected
    assert {"spendfuse.pth", "spendfuse/py.typed"} <= packed
    assert any(name.startswith("spendfuse_collector/migrations/versions/0001") for name in packed)


@pytest.mark.parametrize("source", ["from_wheel", "from_git_url"])
def test_an_install_holds_a_cap_and_reports_the_bill(source, request, rules, provider):
    spendfuse = request.getfixturevalue(source) / "spendfuse"

    program = ("python", TWENTY_CALLS, provider.url)
    done = run(spendfuse, "run", "--rules", rules, "--", *program, status=STOPPED)

    assert done.stderr.startswith("\nSpendfuse: spent $0.")
    assert Decimal("0.09") <= provider.bill_usd <= Decimal("0.10")
    [report] = json.loads(run(spendfuse, "report", "--json").stdout)["rows"]
    assert Decimal(report["usd"]) == provider.bill_usd


def test_the_plain_install_brings_no_web_server_or_database(plain_install):
    listed = uv("pip", "list", "--format", "json", "--python", plain_install / "python").stdout
    names = {package["name"] for package in json.loads(listed)}
    assert "spendfuse" in names
    assert not names & {"fastapi", "starlette", "uvicorn", "sqlalchemy", "asyncpg", "alembic"}


def test_the_plain_install_guards_by_the_variable_alone(plain_install, rules, provider):
    env = {"SPENDFUSE_RULES": rules}
    done = run(plain_install / "python", TWENTY_CALLS, provider.url, env=env, status=STOPPED)
    assert done.stderr == ""
    assert Decimal("0.09") <= provider.bill_usd <= Decimal("0.10")


def test_the_plain_install_checks_rules(plain_install, rules):
    assert "request" in run(plain_install / "spendfuse", "check", rules).stdout


@pytest.mark.parametrize("command", ["serve", "report", "run true"])
def test_the_plain_install_says_which_extra_a_command_needs(plain_install, command):
    said = run(plain_install / "spendfuse", *command.split(), status=1).stderr
    assert "collector extra" in said
    assert "Traceback" not in said


def test_the_otlp_extra_sends_costs_by_the_default_protocol(wheel, tmp_path, rules, provider):
    commands = new_environment(tmp_path / "venv", f"{wheel}[otlp]", "langchain-openai")
    spans = []

    class Endpoint(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            for resource in request.resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Endpoint(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    env = {"SPENDFUSE_RULES": rules, "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}
    program = (commands / "python", TWENTY_CALLS, provider.url)
    server.start()
    try:
        run(commands / "opentelemetry-instrument", *program, env=env, status=STOPPED)
    finally:
        server.stop(None).wait()

    attributes = (attribute for span in spans for attribute in span.attributes)
    costs = [a.value.int_value for a in attributes if a.key == "spendfuse.cost.nano_usd"]
    assert sum(costs) == provider.bill_nano_usd > 0
