"""Real programs, killed and re-ruled while they run."""

import pytest

from tests.support.collector import wait_until
from tests.support.provider import Reply
from tests.support.puppet import Puppet

ROOMY = "rules: [{name: daily, per: tenant, window: month, limit: {usd: 100}}]\n"
SMALL_REPLIES = "{name: reply, per: call, limit: {output_tokens: 1500}}"


def kill(collector, tenant, **more):
    response = collector.admin.post("/v1/kills", json={"match": {"tenant": tenant}, **more})
    assert response.status_code == 201
    return response.json()["id"]


def applied(collector):
    return [(k["applied"], k["processes"]) for k in collector.admin.get("/v1/kills").json()["rows"]]


@pytest.mark.slow
def test_on_postgres_a_threshold_alerts_once_and_a_kill_stops_that_tenant_alone(
    start_collector, postgres_url, provider, slack
):
    collector = start_collector(
        "rules: [{name: daily, per: tenant, window: month, limit: {usd: 0.10}, action: alert,"
        " alert: {at: [50%]}}]\n"
        f"receivers: {{ops: {{slack: {{webhook_url: '{slack.webhook_url}'}}}}}}",
        postgres_url,
    )
    with Puppet(provider.url, collector.env) as program:
        assert [program.ask("invoke", "acme") for _ in range(6)] == ["ok"] * 6
        slack.wait_for_text("acme")
        wait_until(lambda: collector.total()["calls"] == 6)
        assert len(collector.read.get("/v1/alerts").json()["rows"]) == len(slack.messages) == 1

        kill_id = kill(collector, "acme", reason="abuse")

        wait_until(lambda: applied(collector) == [(1, 1)])
        assert program.ask("invoke", "acme") == "killed"
        assert program.ask("invoke", "globex") == "ok"
        wait_until(lambda: program.kills == [{"id": kill_id, "reason": "abuse"}])

    with Puppet(provider.url, collector.env) as later:
        assert later.ask("invoke", "acme") == "killed"
        assert later.ask("invoke", "globex") == "ok"
        collector.admin.delete(f"/v1/kills/{kill_id}")
        wait_until(lambda: later.ask("invoke", "acme") == "ok")
    assert len(provider.requests) == 9


def test_a_kill_breaks_off_whatever_is_in_flight(start_collector, provider):
    collector = start_collector(ROOMY)
    endless, stalled = Reply(endless=True, chunk_seconds=0.05), Reply(stall_after_chunks=1)
    unanswered = Reply(delay_seconds=300)
    cases = [
        *((how, reply) for how in ("stream", "astream") for reply in (endless, stalled)),
        *((how, unanswered) for how in ("ainvoke", "subgraph")),
    ]
    with Puppet(provider.url, collector.env) as program:
        for number, (how, reply) in enumerate(cases, 1):
            provider.always(reply)
            program.tell(how, f"tenant-{number}")
            provider.wait_for_requests(number)

            kill(collector, f"tenant-{number}")

            assert (how, program.answer()) == (how, "killed")
            provider.wait_until_idle()
            assert len(provider.requests) == number


@pytest.mark.slow
def test_a_kill_holds_through_an_outage_and_a_crash_of_the_collector(start_collector, provider):
    collector = start_collector(ROOMY.replace("limit", "action: alert, limit"), process=True)
    with Puppet(provider.url, collector.env) as program:
        assert program.ask("invoke", "acme") == "ok"
        kill_id = kill(collector, "acme")
        wait_until(lambda: applied(collector) == [(1, 1)])

        collector.kill()

        assert program.ask("invoke", "acme") == "killed"
        with Puppet(provider.url, collector.env) as later:
            assert later.ask("invoke", "acme") == "killed"
            assert later.ask("invoke", "globex") == "ok"
            collector.start()
            wait_until(lambda: applied(collector) == [(2, 2)])
        assert program.ask("invoke", "acme") == "killed"
        collector.admin.delete(f"/v1/kills/{kill_id}")
        wait_until(lambda: program.ask("invoke", "acme") == "ok")


@pytest.mark.slow
def test_a_kill_rule_stops_its_tenant_in_every_process(start_collector, provider):
    collector = start_collector(
        f"rules: [{SMALL_REPLIES}, {{name: fuse, per: tenant, limit: {{calls: 2}}, action: kill}}]"
    )
    with Puppet(provider.url, collector.env) as one, Puppet(provider.url, collector.env) as other:
        assert [one.ask("invoke", "acme"), other.ask("invoke", "acme")] == ["ok", "ok"]

        wait_until(lambda: one.kills and other.kills)

        assert [one.ask("invoke", "acme"), other.ask("invoke", "acme")] == ["killed", "killed"]
        assert other.ask("invoke", "globex") == "ok"
        assert "fuse is exhausted" in one.kills[0]["reason"]


@pytest.mark.slow
def test_edits_reach_a_running_program_and_keep_what_was_spent(start_collector, provider):
    def rules(calls):
        return f"rules: [{{name: cap, per: tenant, limit: {{calls: {calls}}}}}]"

    def problem():
        return collector.read.get("/v1/rules").json()["problem"]

    collector = start_collector(rules(2))
    with Puppet(provider.url, collector.env) as program:
        assert [program.ask("invoke", "acme") for _ in range(3)] == ["ok", "ok", "exhausted"]

        collector.write_rules(rules("lots"))
        assert "budget.yaml:1" in wait_until(problem)
        assert program.ask("invoke", "acme") == "exhausted"

        collector.write_rules(rules(3))
        wait_until(lambda: program.ask("invoke", "acme") == "ok")
        assert program.ask("invoke", "acme") == "exhausted"
    assert len(provider.requests) == 3
