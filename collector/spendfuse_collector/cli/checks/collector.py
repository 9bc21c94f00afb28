"""Checks of the collector: the way to it, its token, and what its ledger shows."""

from collections import Counter
from collections.abc import Generator, Iterator
from datetime import UTC, datetime, timedelta

import click
import httpx2

from spendfuse.link.connection import connect, explain_refusal
from spendfuse.pricing.book import PriceBook
from spendfuse.rules.model import RuleSet
from spendfuse.settings import Settings
from spendfuse.wire.kills import describe
from spendfuse.wire.state import STATE_PATH, State
from spendfuse_collector.cli.checks.verdicts import Verdict
from spendfuse_collector.cli.client import call
from spendfuse_collector.words import counted

_MOST_SHOWN = 5


def check_link(settings: Settings) -> Generator[Verdict, None, bool]:
    """Goes the way that a program does. Returns whether the collector can be asked more."""
    url = settings.url
    try:
        with connect(settings) as client:
            ready, answer = client.get("/readyz"), client.get(STATE_PATH)
    except httpx2.RequestError as error:
        cure = "Start it with `spendfuse serve`, or mend SPENDFUSE_URL."
        yield Verdict("fault", "collector", f"{url} can't be reached ({error})", cure)
        return False
    if ready.status_code >= 500:
        cure = "See its log, and whether its database is up (SPENDFUSE_DATABASE_URL)."
        yield Verdict("fault", "collector", f"{url} is not ready ({ready.status_code})", cure)
        return False
    if answer.status_code in (401, 403) and ready.is_success:
        yield Verdict("ok", "collector", f"{url} is ready")
        problem, _, cure = (explain_refusal(answer) or "").partition(": set ")
        yield Verdict("fault", "token", f"the collector {problem}", f"Set {cure}.")
        return True
    try:
        state = State.model_validate_json(answer.content)
    except ValueError:
        yield Verdict(
            "fault",
            "collector",
            f"{url} does not answer as a collector of this version does ({answer.status_code})",
            "Set SPENDFUSE_URL to the collector's own address, with no /v1.",
        )
        return False
    rule_count = len(state.rules.get("rules", ()))
    yield Verdict("ok", "collector", f"{url} is ready, with {counted(rule_count, 'rule')}")
    yield Verdict("ok", "token", "the app token is accepted")
    if not rule_count:
        cure = "Start it with --rules; `spendfuse init` writes a file to begin with."
        yield Verdict("note", "rules", "the collector has none, so nothing is limited", cure)
    for kill in state.kills[:_MOST_SHOWN]:
        text = f"{describe(kill.match)} is stopped (one of {len(state.kills):,} in force)"
        yield Verdict("note", "kills", text, f"To lift it: spendfuse resume {kill.id}")
    return True


def check_ledger(rules: RuleSet | None) -> Iterator[Verdict]:
    """Prices are judged by `rules`, if given, and else by those in force."""
    week_ago = datetime.now(UTC) - timedelta(days=7)
    try:
        status = call("GET", "/v1/rules")
        since = f"{week_ago:%Y-%m-%d}"
        spend = call("GET", "/v1/spend", params={"by": "provider,model", "since": since})
        alerts = call("GET", "/v1/alerts")["rows"]
    except click.ClickException as error:
        yield Verdict("note", "ledger", "prices and alerts were not checked", error.message)
        return
    except ModuleNotFoundError:
        cure = "Reading a local database takes the collector extra."
        yield Verdict("note", "ledger", "prices and alerts were not checked", cure)
        return
    if status["problem"]:
        text = f"the collector did not take the last edit:\n{status['problem']}"
        yield Verdict("fault", "rules", text, "Mend its file; the old rules hold until then.")

    book = PriceBook(rules or RuleSet.from_wire(status["rules"]))
    # A model that was refused for want of a price has no unpriced call.
    unpriced = [
        row
        for row in spend["rows"]
        if (row["unpriced"] or row["refused"])
        and row["model"]
        and book.rates(row["provider"] or "", row["model"], None, 1, output=False) is None
    ]
    for row in unpriced:
        calls = counted(row["unpriced"] + row["refused"], "call")
        yield Verdict(
            "fault",
            "prices",
            f"{row['model']} has no price ({calls} in the last week)",
            f'Add it to the rules, in USD per million tokens: prices: {{"{row["model"]}": '
            "{input: 1, output: 4}}, or {like: gpt-4o}.",
        )
    if not unpriced:
        yield Verdict("ok", "prices", "every model of the last week has one")
    if missing := spend.get("missing"):
        text = f"calls may be missing from the last week ({counted(len(missing), 'gap')})"
        yield Verdict("note", "ledger", text, "See `spendfuse report`; give programs a volume.")

    failed = Counter(
        (delivery["receiver"], delivery["error"])
        for alert in alerts
        if datetime.fromisoformat(alert["at"]) > week_ago
        for delivery in alert["deliveries"]
        if delivery["state"] == "failed"
    )
    for (receiver, problem), count in failed.most_common(_MOST_SHOWN):
        text = f"{counted(count, 'alert')} of the last week never reached {receiver}: {problem}"
        yield Verdict("note", "alerts", text, "Try it with: spendfuse doctor --rules FILE --send")
