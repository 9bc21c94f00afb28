"""Where in the dashboard an alert leads."""

from __future__ import annotations

from urllib.parse import quote

from spendfuse.rules.model import RuleSet
from spendfuse_collector.alerts.events import AccountEvent, Digest, Event, Tally, Trial

_LONGEST_SEARCH = 60


def dashboard_url(event: Event, rules: RuleSet) -> str | None:
    if isinstance(event, AccountEvent):
        # The last label is the most particular: the user, in (tenant, user).
        return budgets_url(event.key[-1][1] if event.key else "", event.rule, rules)
    if isinstance(event, Tally) and event.latest_run_id:
        return _url(f"/runs/{quote(event.latest_run_id, safe='')}", rules)
    return _url("/", rules) if isinstance(event, Digest | Trial) else alerts_url(rules)


def budgets_url(value: str, rule: str, rules: RuleSet) -> str | None:
    return _url(f"/budgets?q={quote((value or rule)[:_LONGEST_SEARCH], safe='')}", rules)


def alerts_url(rules: RuleSet) -> str | None:
    return _url("/alerts", rules)


def _url(path: str, rules: RuleSet) -> str | None:
    return rules.public_url and rules.public_url + path
