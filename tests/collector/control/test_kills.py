import socket
import time

from spendfuse_collector.control import kills
from tests.support.collector import TOKENS, wait_until
from tests.support.spans import our_span

TRIPPING = """
labels: {plan: plan}
rules:
  - {name: free-day, per: tenant, match: {plan: free}, window: day, limit: {usd: 1}, action: kill}
"""


def start_kill(collector, **body):
    response = collector.admin.post("/v1/kills", json=body)
    assert response.status_code == 201, response.text
    return response.json()["id"]


def in_force(collector):
    return collector.admin.get("/v1/kills").json()["rows"]


def logged(collector):
    rows = collector.read.get("/v1/actions").json()["rows"]
    return [row for row in reversed(rows) if row["action"] != "rules"]


def test_a_kill_reaches_every_replicas_listeners_is_counted_and_is_lifted(
    start_collector, database_url, listen
):
    first, second = (start_collector(None, database_url) for _ in range(2))
    listeners = [listen(first.url), listen(second.url), listen(second.url)]

    kill_id = start_kill(first, match={"tenant": ["acme", "trial-*"]}, reason="abuse")

    wait_until(lambda: [(k["applied"], k["processes"]) for k in in_force(second)] == [(3, 3)])
    for listener in listeners:
        assert listener.stops(tenant="acme") and listener.stops(tenant="trial-7")
        assert not listener.stops(tenant="globex") and not listener.stops()
        assert listener.guard.kills[0].reason == "abuse"
    assert len({listener.guard.hash_key for listener in listeners}) == 1

    assert second.admin.delete(f"/v1/kills/{kill_id}?reason=paid").status_code == 200

    wait_until(lambda: not any(listener.kill_ids for listener in listeners))
    assert second.admin.delete(f"/v1/kills/{kill_id}").status_code == 404
    assert [(a["action"], a["subject"], a["reason"], a["origin"]) for a in logged(first)] == [
        ("kill", "tenant=acme|trial-*", "abuse", "api (127.0.0.1)"),
        ("resume", "tenant=acme|trial-*", "paid", "api (127.0.0.1)"),
    ]


def test_a_kill_may_name_one_run_or_everything_and_outlives_a_restart(start_collector, listen):
    collector = start_collector()
    start_kill(collector, match={"run": "abc"})
    listener = listen(collector.url)
    assert listener.stops("abc") and not listener.stops("abd")

    start_kill(collector, all=True)
    collector.restart()

    assert listen(collector.url).stops("abd", tenant="anyone")


def test_a_timed_kill_ends_by_itself_and_the_log_says_so(start_collector, database_url, listen):
    collector = start_collector(None, database_url)
    lasting = start_kill(collector, match={"user": 42}, **{"for": "1h"})
    start_kill(collector, match={"tenant": "acme"}, **{"for": "200ms"})
    listener = listen(collector.url)

    wait_until(lambda: logged(collector)[-1]["origin"] == "clock")

    wait_until(lambda: listener.kill_ids == [lasting])
    assert listener.stops(user="42")


def test_a_request_that_is_unclear_stops_nothing_and_says_why(start_collector):
    collector = start_collector()
    acme = {"match": {"tenant": "acme"}}
    for body, said in [
        ({}, "give either"),
        ({"match": {}}, "give either"),
        ({**acme, "all": True}, "give either"),
        ({"all": "false"}, "boolean"),
        ({"match": {"tenent": "acme"}}, "did you mean `tenant`"),
        ({"match": {"tenant": []}}, "empty list"),
        ({"match": {"tenant": None}}, "one value"),
        ({"match": {"tenant": "a\0"}}, "character"),
        ({"match": {"tenant": "a" * 2000}}, "1,000"),
        ({**acme, "for": "soon"}, "not a duration"),
        ({**acme, "for": "0s"}, "more than 0"),
        ({**acme, "fro": "1h"}, "fro"),
    ]:
        response = collector.admin.post("/v1/kills", json=body)
        assert (response.status_code, said in response.text) == (422, True), response.text
    assert collector.app.post("/v1/kills", json=acme).status_code == 403
    assert in_force(collector) == []


def test_a_kill_rule_trips_once_for_that_account_alone(start_collector, database_url, listen):
    collector = start_collector(TRIPPING, database_url)
    collector.send(our_span("0.9", tenant="*", plan="free"))
    assert in_force(collector) == []

    collector.send(our_span("0.1", tenant="*", plan="free"))
    collector.send(our_span("0.1", tenant="*", plan="free"))

    [kill] = in_force(collector)
    assert (kill["rule"], kill["origin"]) == ("free-day", "rule free-day")
    assert kill["expires_at"].endswith("T00:00:00Z")
    listener = listen(collector.url)
    assert listener.stops(tenant="*", plan="free")
    assert not listener.stops(tenant="acme", plan="free")
    assert not listener.stops(tenant="*", plan="paid")

    collector.admin.delete(f"/v1/kills/{kill['id']}")
    collector.send(our_span("0.1", tenant="*", plan="free"))
    collector.send(our_span("5", tenant="late", plan="free", at=time.time() - 2 * 86_400))
    assert in_force(collector) == []


def test_calls_without_the_label_are_killed_apart_from_all_others(start_collector, listen):
    collector = start_collector(TRIPPING)
    collector.send(our_span("1", plan="free"))
    listener = listen(collector.url)
    assert listener.stops(plan="free") and not listener.stops(plan="free", tenant="acme")
    assert kills.describe(listener.guard.kills[0].match) == "plan=free, tenant=(none)"


def test_a_process_that_hangs_up_is_no_longer_counted(start_collector):
    collector = start_collector()
    start_kill(collector, all=True)
    answer = wait_until(lambda: (r := collector.app.get("/v1/state")).json()["kills"] and r)
    query = f"process=p&applied={answer.json()['version']}&seen={answer.headers['etag'][1:-1]}"
    headers = f"host: x\r\nauthorization: Bearer {TOKENS['app']}\r\n\r\n"

    with socket.create_connection(("127.0.0.1", collector.port)) as connection:
        connection.sendall(f"GET /v1/state?{query} HTTP/1.1\r\n{headers}".encode())
        wait_until(lambda: in_force(collector)[0]["applied"] == 1)

    wait_until(lambda: in_force(collector)[0]["processes"] == 0, timeout_seconds=15)
