"""Reads spans as the collector does, and checks that its tables agree with each other."""

from collections import Counter

from sqlalchemy import func, select

from spendfuse.rules.model import RuleSet
from spendfuse_collector.ingest import otlp_protobuf
from spendfuse_collector.ingest.reader import SpanReader
from spendfuse_collector.store.rollups import DAILY_CUTS, QUARTERS
from spendfuse_collector.store.tables.ledger import TOTALS, calls, rollups, runs
from tests.support.spans import export_request

_READER = SpanReader(RuleSet())


def entries_of(*spans, rules=None, resource=None, scope=""):
    """The entries of the model calls among the spans, none of which may be rejected."""
    body = export_request(spans, resource=resource, scope=scope).SerializeToString()
    reader, rejected = SpanReader(rules) if rules else _READER, Counter()
    read = reader.read_all(otlp_protobuf.read_batches(body), otlp_protobuf.read_span, rejected)
    entries = [entry for entry in read if entry]
    assert not rejected
    return entries


def agreed_totals(conn):
    """The ledger's totals, once every rollup and the runs are seen to have the same."""

    def sums(table, *where):
        row = conn.execute(
            select(*(func.sum(table.c[name]) for name in TOTALS)).where(*where)
        ).one()
        return {name: int(total or 0) for name, total in zip(TOTALS, row, strict=True)}

    totals = sums(calls, calls.c.counted)
    for cut in (QUARTERS, *DAILY_CUTS):
        assert sums(rollups, rollups.c.cut == cut.number) == totals, cut
    assert sums(runs) == totals
    return totals
