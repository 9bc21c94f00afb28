"""Prometheus metrics."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import NamedTuple

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from sqlalchemy import Connection

from spendfuse.rules.measures import NANO_PER_USD, public_amount
from spendfuse.rules.model import RuleSet, format_key
from spendfuse_collector.api.auth import CollectorDep, Read
from spendfuse_collector.budgets.leasing import ledger_gaps
from spendfuse_collector.budgets.listing import list_budgets
from spendfuse_collector.control.feed import Feed
from spendfuse_collector.control.live_rules import LiveRules
from spendfuse_collector.ingest.intake import Intake
from spendfuse_collector.reports.spend import spend
from spendfuse_collector.service import Collector
from spendfuse_collector.store.database import Unavailable
from spendfuse_collector.store.kills import kills_in_force
from spendfuse_collector.store.outbox import count_by_receiver

router = APIRouter(tags=["operations"])

# Tenants, users and sessions are never labels of the totals: there can be millions.
_SPEND_LABELS = ("service", "provider", "model")
_MOST_SPEND_SERIES = 1000
_FULLEST_ACCOUNTS = 100
# A field of `Totals`: its metric, what that counts, and the divisor.
_SPEND_METRICS = {
    "nano_usd": ("cost_usd", "Dollars spent.", NANO_PER_USD),
    "estimated_nano_usd": ("estimated_cost_usd", "The part that is an estimate.", NANO_PER_USD),
    "calls": ("calls", "Requests sent to providers.", 1),
    "refused": ("refused_calls", "Calls refused.", 1),
    "unpriced": ("unpriced_calls", "Calls whose cost is not known.", 1),
    "input_tokens": ("input_tokens", "Input tokens.", 1),
    "output_tokens": ("output_tokens", "Output tokens.", 1),
}


class _Scrape(NamedTuple):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(collector: CollectorDep, _: Read) -> Response:
    """What comes from the database is the same on every replica: take its `max`, not its sum."""
    try:
        stored = await collector.db.read(lambda conn: list(_stored(conn, collector.rules)))
    except Unavailable:
        stored = []
    up = _gauge("database_up", "Whether this replica can read its database.", bool(stored))
    scrape = _Scrape([up, *stored, *_of_replica(collector), *PROCESS_COLLECTOR.collect()])
    return Response(generate_latest(scrape), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _stored(conn: Connection, rules: RuleSet) -> Iterator[Metric]:
    rows = spend(conn, rules, _SPEND_LABELS, limit=_MOST_SPEND_SERIES)
    for field, (name, meaning, divisor) in _SPEND_METRICS.items():
        counter = CounterMetricFamily(f"spendfuse_{name}", meaning, labels=_SPEND_LABELS)
        for row in rows:
            counter.add_metric(list(row.labels.values()), getattr(row.totals, field) / divisor)
        yield counter

    accounts = list_budgets(conn, rules, limit=_FULLEST_ACCOUNTS)
    for field in ("limit", "spent", "held"):
        meaning = f"The {field} amount of the fullest accounts, in their present windows."
        labels = ("rule", "key", "measure")
        gauge = GaugeMetricFamily(f"spendfuse_budget_{field}", meaning, labels=labels)
        for account in accounts:
            amount = float(public_amount(account.measure, getattr(account, field)))
            gauge.add_metric([account.rule, format_key(account.key), account.measure], amount)
        yield gauge

    alerts = GaugeMetricFamily(
        "spendfuse_alert_deliveries", "Alerts waiting or given up on.", labels=("receiver", "state")
    )
    for state in ("pending", "failed"):
        counts = dict.fromkeys(rules.receivers, 0) | count_by_receiver(conn, state)
        for receiver, count in counts.items():
            alerts.add_metric([receiver, state], count)
    yield alerts

    gaps = ledger_gaps(conn)
    yield _gauge("dropped_calls", "Calls that full spools dropped.", gaps.dropped_calls)
    yield _gauge("lost_processes", "Processes gone silent with credit.", gaps.lost_processes)
    yield _gauge("kills", "Kills in force.", len(kills_in_force(conn)))


def _of_replica(collector: Collector) -> Iterator[Metric]:
    tally = asdict(collector.part(Intake).tally)
    overloads = tally.pop("overloads")
    yield CounterMetricFamily("spendfuse_ingest_overloads", "Exports told to wait.", overloads)
    spans = CounterMetricFamily("spendfuse_ingest_spans", "Spans received.", labels=("result",))
    for result, count in tally.items():
        spans.add_metric([result], count)
    yield spans
    yield _gauge("listening_processes", "Programs polling.", len(collector.part(Feed).listeners))
    is_valid = collector.part(LiveRules).problem is None
    yield _gauge("rules_file_valid", "0 while an edit of the rules file is not taken.", is_valid)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"spendfuse_{name}", meaning, value)
