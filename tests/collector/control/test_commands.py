import json
import sys

import pytest
from click.testing import CliRunner
from rich.console import Console

from spendfuse_collector.cli import doctor
from spendfuse_collector.cli.main import main
from spendfuse_collector.cli.summary import Summary
from spendfuse_collector.store.entries import Entry
from tests.support.collector import wait_until
from tests.support.postgres import free_port
from tests.support.spans import our_span

RULES = "rules: [{name: day, per: tenant, window: day, limit: {usd: 5}}]\n"


def spendfuse(*arguments, env=None, status=0):
    result = CliRunner().invoke(main, [str(a) for a in arguments], env=env, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def without_hooks(monkeypatch):
    """Checking them takes a process that imports LangChain, which one test does."""
    monkeypatch.setattr(doctor, "check_hooks", list)


def test_kill_says_who_has_applied_it_and_resume_lifts_only_what_is_named(start_collector, listen):
    collector = start_collector(RULES)
    env, listener = collector.cli_env, listen(collector.url)
    other = json.loads(spendfuse("kill", "tenant=acme", "user=7", "--json", env=env))
    wait_until(lambda: "1 of 1" in spendfuse("kill", "--list", env=env))

    said = spendfuse("kill", "tenant=acme", "--for", "1h", "--reason", "a\x1b[2Jb", env=env)

    assert "Killed tenant=acme until 2" in said and "Applied by 1 of 1 live process." in said
    assert listener.stops(tenant="acme")
    assert "a\\x1b[2Jb" in spendfuse("kill", "--list", env=env)
    assert "no kill of tenant=acm " in spendfuse("resume", "tenant=acm", env=env, status=1)
    assert other["id"] in spendfuse("resume", "tenant=acme", "--reason", "paid", env=env)
    wait_until(lambda: listener.kill_ids == [other["id"]])
    spendfuse("resume", other["id"], env=env)
    log = json.loads(spendfuse("actions", "--json", env=env))["rows"]
    assert [row["action"] for row in log] == ["resume", "resume", "kill", "kill", "rules"]
    assert (log[1]["reason"], log[1]["origin"][:3]) == ("paid", "cli")


def test_without_a_url_a_kill_goes_through_the_state_folders_database(start_collector, listen):
    collector = start_collector(RULES)
    env, listener = {"SPENDFUSE_HOME": str(collector.home)}, listen(collector.url)

    spendfuse("kill", "--all", env=env)
    wait_until(listener.stops)
    spendfuse("resume", "--all", env=env)
    wait_until(lambda: not listener.stops())

    assert "did you mean `tenant`" in spendfuse("kill", "tenent=a", env=env, status=1)
    for arguments in ([], ["acme"], ["tenant="], ["tenant=a", "--all"]):
        spendfuse("kill", *arguments, env=env, status=2)
    assert spendfuse("kill", "--list", env=env) == "No kill is in force.\n"


@pytest.mark.slow
def test_doctor_passes_a_sound_set_up(start_collector):
    said = spendfuse("doctor", env=start_collector(RULES).cli_env)
    topics = [line.split()[1] for line in said.splitlines() if line.startswith("ok")]
    assert topics == ["hooks", "collector", "token", "spool", "prices"]


def test_doctor_names_each_fault_with_its_cure(start_collector, tmp_path, without_hooks):
    collector = start_collector(RULES)
    collector.send(our_span(None, model="house-7b"), our_span(outcome="refused", model="house-9b"))
    (shared := tmp_path / "shared.yaml").write_text(RULES)
    (mistaken := tmp_path / "mistaken.yaml").write_text("rule: []")
    for env, fault, cure in [
        ({}, "house-7b has no price", 'prices: {"house-9b"'),
        ({"APP_TOKEN": "wrong"}, "refused this program's token", "Set SPENDFUSE_APP_TOKEN"),
        ({"URL": f"http://127.0.0.1:{free_port()}"}, "can't be reached", "spendfuse serve"),
        ({"URL": f"{collector.url}/v1"}, "does not answer as a collector", "with no /v1"),
        ({"HOME": shared / "home"}, "can't write in", "Set SPENDFUSE_HOME"),
        ({"RULES": shared}, "both set", "unset one"),
        ({"RULES": shared, "URL": ""}, "need a collector: day", "spendfuse run"),
        ({"RULES": mistaken, "URL": ""}, "mistaken.yaml:1", "did you mean `rules`"),
    ]:
        env = collector.cli_env | {f"SPENDFUSE_{name}": str(value) for name, value in env.items()}
        said = spendfuse("doctor", env=env, status=1)
        assert fault in said and cure in said, said


def test_doctor_on_a_plain_install_passes_over_a_database(tmp_path, without_hooks, monkeypatch):
    (tmp_path / "spendfuse.db").touch()
    monkeypatch.setitem(sys.modules, "spendfuse_collector.api.app", None)
    said = spendfuse("doctor", env={"SPENDFUSE_HOME": str(tmp_path)})
    assert "takes the collector extra" in said


def test_doctor_tries_each_receiver_and_prints_no_url(slack, tmp_path, without_hooks):
    (path := tmp_path / "budget.yaml").write_text(
        f"receivers:\n  ops: {{slack: {{webhook_url: '{slack.webhook_url}'}}}}\n"
        "  unset: {slack: {webhook_url: '${NO_SUCH_VARIABLE}'}}\n"
    )
    spendfuse("doctor", "--rules", path)
    assert not slack.messages

    said = spendfuse("doctor", "--rules", path, "--send", status=1)

    assert "ops (slack) took a test message" in said and "NO_SUCH_VARIABLE" in said
    assert len(slack.messages) == 1 and slack.webhook_url not in said


def entry(nano_usd=15_000_000, model="gpt-4o", tenant="acme", **fields):
    return Entry(
        1, b"", b"", "run", {"model": model, "tenant": tenant}, cost_nano_usd=nano_usd, **fields
    )


def summarised(*entries, taken_back=()):
    summary = Summary()
    summary.observe(entries, taken_back)
    return [" ".join(line.split()) for line in summary.text(Console(width=79)).splitlines()]


def test_the_summary_never_shows_an_unknown_or_tiny_cost_as_nothing():
    lines = summarised(
        entry(),
        entry(cost_source="estimated"),
        entry(40, model="text-embedding-3-small"),
        entry(0, model="house-7b", cost_source="unpriced"),
    )
    assert "Spendfuse: spent $0.0300 on 4 model calls" in lines
    assert "text-embedding-3-small 1 0 0 <$0.0001" in lines
    assert "house-7b 1 0 0 unpriced" in lines
    assert any(line.startswith("$0.0150 of it is estimated") for line in lines)
    assert any("Add house-7b under `prices`" in line for line in lines)


def test_the_summary_stays_short_and_labels_stay_text():
    stop = {"outcome": "refused", "requests": 0, "rule": "day", "cause": "exhausted"}
    lines = summarised(
        entry(10**9, tenant="[red]\x1b[2J"),
        *(entry(tenant=f"t{n}") for n in range(100)),
        *(entry(0, tenant=f"t{n}", **stop) for n in range(50)),
        entry(rule="chat", action="downgrade", crossed=["80 usd trial"]),
        taken_back=[entry()],
    )
    assert len(lines) < 25 and "Spendfuse: spent $2.50 on 101 model calls" in lines
    assert "[red]\\x1b[2J 1 0 0 $1.00" in lines
    assert "day refused 50 calls of 50 tenants: the budget was spent" in lines
    assert "chat downgraded 1 call of acme" in lines
    assert "trial warned of 1 call of acme: 80% of its usd limit" in lines
