import re

import pytest
from fastapi.routing import iter_route_contexts

from spendfuse.errors import ConfigurationError
from spendfuse_collector.api.app import create_app
from spendfuse_collector.tokens import Tokens
from tests.support.collector import ThreadCollector

OPEN = {
    "GET /healthz",
    "GET /readyz",
    "GET /docs",
    "GET /docs/oauth2-redirect",
    "GET /openapi.json",
    "GET /static/x",
    "GET /login",
    "POST /login",
    "POST /logout",
    "POST /v1/slack/actions",  # signed by Slack
}
FOR_PROGRAMS = {"POST /v1/traces", "POST /v1/leases", "POST /v1/leases/farewell", "GET /v1/state"}
SECRET = "hunter2"
RULES = f"receivers: {{ops: {{webhook: {{url: 'http://127.0.0.1:9/{SECRET}', secret: {SECRET}}}}}}}"


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with ThreadCollector(tmp_path_factory.mktemp("access"), RULES) as collector:
        yield collector


@pytest.fixture(scope="module")
def routes(collector):
    found = {
        f"{method} {re.sub('{.*?}', 'x', route.path)}"
        for route in iter_route_contexts(create_app(collector.collector).routes)
        for method in route.methods or ()
        if method != "HEAD"
    }
    assert found > OPEN | FOR_PROGRAMS | {"GET /", "GET /metrics", "DELETE /v1/kills/x"}
    return found - OPEN


def let_in(client, routes):
    return {
        route for route in routes if client.request(*route.split()).status_code not in (401, 403)
    }


@pytest.mark.parametrize("token", [None, "wrong", "test-admin-toke", "test-admin-token,x"])
def test_every_route_refuses_a_missing_or_wrong_token(collector, routes, token):
    with collector.client(token) as client:
        assert let_in(client, routes) == set()


def test_the_app_token_reads_no_report(collector, routes):
    assert let_in(collector.app, routes) == FOR_PROGRAMS


def test_the_read_token_changes_nothing(collector, routes):
    allowed = let_in(collector.read, routes)

    assert {route for route in allowed if not route.startswith("GET")} == {"POST /v1/backtest"}
    assert allowed > {"GET /", "GET /v1/spend", "GET /v1/budgets", "GET /metrics"}


def test_no_answer_holds_a_receivers_secret(collector, routes):
    for method, path in map(str.split, routes):
        if method == "GET":
            assert SECRET not in collector.admin.get(path).text


def test_a_body_is_not_read_before_the_token_or_past_the_limit(collector):
    headers = {"content-type": "application/json"}

    assert collector.anonymous.post("/v1/kills", content=b"{", headers=headers).status_code == 401
    assert collector.admin.post("/v1/kills", content=bytes(3 * 2**20)).status_code == 413


def test_the_api_page_needs_no_other_host(collector):
    links = re.findall(r'(?:src|href)="([^"]+)"', collector.anonymous.get("/docs").text)

    assert links and all(link.startswith("/docs/") for link in links)
    assert all(collector.anonymous.get(link).status_code == 200 for link in links)


def test_tokens_are_generated_once_and_can_be_rotated(tmp_path, monkeypatch):
    monkeypatch.setenv("SPENDFUSE_APP_TOKEN", "new, old")

    tokens = Tokens.from_environment(tmp_path)

    assert [tokens.role_of(token) for token in ("new", "old", "")] == ["app", "app", None]
    assert Tokens.from_environment(tmp_path).role_of(tokens.admin[0]) == "admin"


def test_one_token_in_two_roles_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SPENDFUSE_APP_TOKEN", "same")
    monkeypatch.setenv("SPENDFUSE_ADMIN_TOKEN", "other,same")

    with pytest.raises(ConfigurationError, match="the same token"):
        Tokens.from_environment(tmp_path)
