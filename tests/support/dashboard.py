"""Reads the dashboard's pages without a browser."""

import html
import json
import re

RULES = """
labels: {plan: plan}
rules:
  - {name: tenant-credit, per: tenant, limit: {usd: 1}}
  - {name: company, window: month, limit: {usd: 500}}
"""


def text_of(response):
    """The words of the page's main part."""
    main = response.text.partition("<main")[2].partition(">")[2].partition("</main>")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", main)).split())


def chart_of(response):
    assert response.status_code == 200, response.text
    return json.loads(html.unescape(re.search(r'data-chart="([^"]*)"', response.text)[1]))


def series_totals(response):
    return {series["name"]: series["total"] for series in chart_of(response)["series"]}


def form_key_of(response):
    return re.search(r'name="form_key" value="([^"]*)"', response.text)[1]


def sign_in(collector, role="admin", **request):
    """Leaves the cookie with `collector.anonymous`, and returns the answer."""
    return collector.anonymous.post("/login", data={"token": collector.tokens[role]}, **request)


def kills_of(collector):
    return collector.admin.get("/v1/kills").json()["rows"]
