import re
import time
from dataclasses import replace

import pytest
import time_machine

from spendfuse_collector.tokens import Tokens
from spendfuse_collector.web.access import COOKIE, sign, verify
from spendfuse_collector.web.login import login_link
from tests.support.collector import ThreadCollector
from tests.support.dashboard import RULES, form_key_of, kills_of, sign_in, text_of
from tests.support.spans import our_span

PAGES = ["/", "/budgets", "/runs", "/runs/run-1", "/findings", "/alerts"]
FORMS = [
    "/kill?tenant=acme",
    "/kill/everything",
    "/resume/1",
    "/raise/tenant-credit/usd?tenant=acme",
]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with ThreadCollector(tmp_path_factory.mktemp("collector"), RULES) as collector:
        collector.send(our_span(tenant="acme", run="run-1"))
        yield collector


@pytest.fixture
def collector(running):
    tokens = running.collector.tokens
    running.anonymous.cookies.clear()
    yield running
    running.collector.tokens = tokens
    for kill in kills_of(running):
        running.admin.delete(f"/v1/kills/{kill['id']}")


@pytest.mark.parametrize("path", PAGES)
def test_a_page_needs_the_read_or_admin_token(collector, path):
    for headers in ({}, {"authorization": "Bearer wrong"}, {"cookie": f"{COOKIE}=wrong"}):
        refused = collector.anonymous.get(path, headers=headers)
        assert refused.status_code == 401
        assert 'name="token"' in refused.text
        assert "acme" not in refused.text
    assert collector.app.get(path).status_code == 403
    assert collector.read.get(path).status_code == 200
    assert collector.admin.get(path).status_code == 200


def test_the_cookie_holds_no_token_and_opens_no_api_route(collector):
    cookie = sign_in(collector).headers["set-cookie"]
    assert collector.tokens["admin"] not in cookie
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and "Secure" not in cookie
    assert collector.anonymous.get("/").status_code == 200
    assert collector.anonymous.get("/v1/kills").status_code == 401


@pytest.mark.parametrize(
    "headers",
    [
        {"x-forwarded-proto": "https"},
        {"origin": "https://spend.example.com", "sec-fetch-site": "same-origin"},
    ],
)
def test_behind_a_tls_proxy_the_cookie_is_secure(collector, headers):
    answer = sign_in(collector, headers=headers)
    assert "Secure" in answer.headers["set-cookie"]
    assert answer.headers["location"] == "/"


@pytest.mark.parametrize("token", ["", "wrong", "test-app-token", "é\0"])
def test_other_tokens_do_not_sign_in(collector, token):
    answer = collector.anonymous.post("/login", data={"token": token})
    assert answer.status_code == 401
    assert "set-cookie" not in answer.headers


def test_a_cookie_works_on_another_replica(collector, start_collector):
    cookie = sign_in(collector).cookies[COOKIE]
    replica = start_collector(RULES, collector.database_url)
    assert replica.anonymous.get("/", headers={"cookie": f"{COOKIE}={cookie}"}).status_code == 200


def test_a_cookie_ends_when_its_token_is_rotated_out(collector):
    sign_in(collector)
    tokens = collector.collector.tokens
    collector.collector.tokens = replace(tokens, admin=("new-token", *tokens.admin))
    assert collector.anonymous.get("/kill").status_code == 200
    collector.collector.tokens = replace(tokens, admin=("new-token",))
    assert collector.anonymous.get("/").status_code == 401


def test_signing_out_removes_the_cookie(collector):
    sign_in(collector)
    collector.anonymous.post("/logout")
    assert collector.anonymous.get("/").status_code == 401


@pytest.mark.parametrize(("purpose", "seconds"), [("link", 600), ("cookie", 7 * 86_400)])
def test_links_and_cookies_expire(purpose, seconds):
    tokens, now = Tokens(("app",), ("read",), ("admin",)), time.time()
    signed = sign("admin", purpose)
    for later, is_good in ((-30, True), (seconds - 30, True), (seconds + 30, False)):
        with time_machine.travel(now + later):
            assert bool(verify(tokens, signed, purpose)) == is_good


def test_the_printed_link_signs_in_and_is_no_cookie_itself(collector):
    link = login_link(collector.url, collector.collector.tokens)
    assert collector.tokens["admin"] not in link
    as_cookie = {"cookie": f"{COOKIE}={link.partition('=')[2]}"}
    assert collector.anonymous.get("/", headers=as_cookie).status_code == 401
    assert collector.anonymous.get(link[:-9]).status_code == 401
    assert collector.anonymous.get(link).status_code == 303
    assert collector.anonymous.get("/kill").status_code == 200


@pytest.mark.parametrize(
    ("destination", "location"),
    [
        ("/budgets?q=acme", "/budgets?q=acme"),
        ("https://example.com", "/"),
        ("//example.com", "/"),
        ("/\\example.com", "/"),
        ("/\t/example.com", "/"),
    ],
)
def test_signing_in_never_leads_to_another_site(collector, destination, location):
    form = {"token": collector.tokens["read"], "destination": destination}
    assert collector.anonymous.post("/login", data=form).headers["location"] == location


@pytest.mark.parametrize("path", FORMS)
def test_the_read_token_changes_nothing(collector, path):
    sign_in(collector, "read")
    for client in (collector.read, collector.anonymous):
        assert client.get(path).status_code == 403
        assert client.post(path, data={"limit": "9"}).status_code == 403
    assert kills_of(collector) == []
    assert "data-confirm" not in collector.read.get("/budgets").text


@pytest.mark.parametrize("path", FORMS)
def test_a_form_needs_the_key_of_its_own_login(collector, path):
    sign_in(collector)
    earlier_key = form_key_of(collector.anonymous.get("/kill"))
    sign_in(collector)
    for key in ("", "é", earlier_key):
        answer = collector.anonymous.post(path, data={"form_key": key, "limit": "9"})
        assert answer.status_code == 403
    assert kills_of(collector) == []


@pytest.mark.parametrize(
    "headers",
    [
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"origin": "http://example.com"},
        {"origin": "null"},
    ],
)
def test_a_form_from_another_site_is_refused(collector, headers):
    assert sign_in(collector, headers=headers).status_code == 403
    sign_in(collector)
    form = {"form_key": form_key_of(collector.anonymous.get("/kill"))}
    refused = collector.anonymous.post("/kill?tenant=acme", data=form, headers=headers)
    assert "another site" in text_of(refused)
    assert kills_of(collector) == []
    collector.anonymous.post("/kill?tenant=acme", data=form, headers={"origin": collector.url})
    assert len(kills_of(collector)) == 1


def test_a_page_loads_only_from_the_collector(collector):
    page = collector.read.get("/")
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    addresses = re.findall(r'<(?:script|link|img)[^>]* (?:src|href)="([^"]*)"', page.text)
    assert any("chartjs" in address for address in addresses)
    for address in addresses:
        assert address.startswith("/static/")
        assert "immutable" in collector.anonymous.get(address).headers["cache-control"]
    assert collector.anonymous.get("/static/missing.js").status_code == 404
