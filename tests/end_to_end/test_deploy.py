"""The files of deploy/, as far as they can be tried without a container engine."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import httpx2
import pytest
import yaml

from spendfuse.rules.loader import load_rules
from tests.support.collector import TOKENS, wait_until
from tests.support.postgres import free_port
from tests.support.spans import our_span

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
RULES = """
rules: [{name: day, per: tenant, window: day, limit: {usd: 1}}]
receivers: {ops: {webhook: {url: "${NOT_SET}"}}}
"""


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def output(*arguments, **options):
    return subprocess.check_output(arguments, text=True, **options)


def queries():
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


def collector_with_spend(start_collector):
    collector = start_collector(RULES)
    collector.send(our_span("0.25", tenant="acme"))
    return collector


def test_alerts_and_panels_name_only_metrics_that_the_collector_has(start_collector):
    [group] = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    expressions = " ".join(queries() + [rule["expr"] for rule in group["rules"]])
    scrape = collector_with_spend(start_collector).read.get("/metrics").text
    offered = set(re.findall(r"^spendfuse_\w+", scrape, re.MULTILINE))
    assert set() < set(re.findall(r"spendfuse_\w+", expressions)) <= offered


def test_the_rules_for_kubernetes_are_valid():
    assert load_rules(DEPLOY / "kubernetes/budget.yaml").rules


@pytest.mark.opt_in
def test_compose_has_no_default_secret(tmp_path):
    copy = shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=shutil.ignore_patterns(".env"))
    config = (tool("docker-compose"), "-f", copy / "compose.yaml", "config")
    assert "make-secrets.sh" in subprocess.run(config, capture_output=True, text=True).stderr

    output(copy / "make-secrets.sh")

    services = yaml.safe_load(output(*config))["services"]
    collector, example = (services[name]["environment"] for name in ("collector", "example"))
    assert len(example["SPENDFUSE_APP_TOKEN"]) == 48
    assert example["SPENDFUSE_APP_TOKEN"] == collector["SPENDFUSE_APP_TOKEN"]
    assert collector["SPENDFUSE_ADMIN_TOKEN"] not in example.values()


@pytest.mark.opt_in
def test_kustomize_builds_two_replicas_with_their_rules():
    built = output(tool("kubectl"), "kustomize", DEPLOY / "kubernetes")
    kinds = {document["kind"]: document for document in yaml.safe_load_all(built)}
    assert kinds["Deployment"]["spec"]["replicas"] == 2
    volume = kinds["Deployment"]["spec"]["template"]["spec"]["volumes"][0]
    assert volume["configMap"]["name"] == kinds["ConfigMap"]["metadata"]["name"]


@pytest.mark.opt_in
def test_promtool_passes_the_alerts():
    said = output(tool("promtool"), "test", "rules", DEPLOY / "prometheus/alerts_test.yml")
    assert "SUCCESS" in said


@pytest.mark.opt_in
def test_prometheus_scrapes_the_collector_and_every_panel_has_data(
    start_collector, launch, tmp_path
):
    collector, port = collector_with_spend(start_collector), free_port()
    folder = shutil.copytree(DEPLOY / "prometheus", tmp_path / "prometheus")
    config = folder / "prometheus.yml"
    config.write_text(config.read_text().replace("4380", str(collector.port)).replace("30s", "1s"))
    (folder / "spendfuse-read-token").write_text(TOKENS["read"])
    launch(
        tool("prometheus"),
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path / 'data'}",
        f"--web.listen-address=127.0.0.1:{port}",
    )

    def ask(query):
        with suppress(httpx2.TransportError):
            query = re.sub(r"\$__\w+", "1m", query)
            answer = httpx2.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": query})
            assert answer.status_code in (200, 503), answer.text
            return answer.is_success and answer.json()["data"]["result"]

    for query in queries():
        wait_until(lambda query=query: ask(query), what=query)
    assert ask("spendfuse_cost_usd_total")[0]["value"][1] == "0.25"


@pytest.mark.opt_in
@pytest.mark.timeout(900)
def test_the_images_own_commands_run_the_compose_example(launch, restartable_postgres, tmp_path):
    port, source, cluster = str(free_port()), tmp_path / "src", restartable_postgres
    source.mkdir()

    def here(text):
        text = text.replace("/opt/", f"{tmp_path}/").replace("/etc/spendfuse", f"{ROOT}/examples")
        return text.replace("0.0.0.0", "127.0.0.1").replace("4380", port)

    dockerfile = here((DEPLOY / "Dockerfile").read_text().replace("\\\n", ""))
    for verb, *words in map(shlex.split, re.findall(r"^(?:COPY|RUN) .*", dockerfile, re.MULTILINE)):
        if verb == "COPY" and not words[0].startswith("--from"):
            for name in words[:-1]:
                copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
                copy(ROOT / name, source / words[-1])
        elif verb == "RUN" and words[0] != "useradd":
            output(*(sys.executable if word == "python" else word for word in words), cwd=source)
    example, health, _ = map(json.loads, re.findall(r"CMD (\[.*\])", dockerfile))
    [entry_point] = map(json.loads, re.findall(r"ENTRYPOINT (.*)", dockerfile))
    compose = re.sub(r"\$\{(\w+):.*\}", r"made-up-\1", (DEPLOY / "compose.yaml").read_text())
    compose = compose.replace("@postgres/spendfuse", f"@127.0.0.1:{cluster.port}/postgres")
    services = yaml.safe_load(here(compose.replace("//collector:", "//127.0.0.1:")))["services"]

    def env(name):
        given = {key: value for key, value in services[name]["environment"].items() if value}
        return given | {"PATH": f"{tmp_path}/spendfuse/bin", "SPENDFUSE_HOME": f"{tmp_path}/{name}"}

    password = services["postgres"]["environment"]["POSTGRES_PASSWORD"]
    cluster.execute(f"ALTER ROLE spendfuse PASSWORD '{password}'")
    (cluster.folder / "data/pg_hba.conf").write_text("host all all all scram-sha-256\n")
    cluster.restart()

    command = (*entry_point, *services["collector"]["command"], "--port", port)
    collector = launch(*command, env=env("collector"), stderr=None)
    wait_until(lambda: launch(*health, env=env("collector")).wait() == 0)
    printed, complaints = launch(*example, env=env("example")).communicate(timeout=120)

    assert "BudgetExceeded: ticket" in printed and not complaints
    asking = os.environ | env("collector") | {"SPENDFUSE_URL": f"http://127.0.0.1:{port}"}
    [total] = json.loads(output(*entry_point, "report", "--json", env=asking))["rows"]
    assert Decimal("0.2") < Decimal(total["usd"]) < Decimal("0.3")
    collector.terminate()
    assert collector.wait(15) == 0
