"""Reads the ledger once, oldest call first, and ranks what each kind of finding makes of it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import Connection

from spendfuse.rules.model import RuleSet
from spendfuse_collector.reports.audit.calls import CallReader
from spendfuse_collector.reports.audit.findings import Finding
from spendfuse_collector.reports.audit.loops import Loops
from spendfuse_collector.reports.audit.outliers import Outliers
from spendfuse_collector.reports.audit.prefixes import UncachedPrefixes
from spendfuse_collector.reports.audit.resent import ResentHistory
from spendfuse_collector.reports.audit.resumes import Resumes
from spendfuse_collector.reports.audit.retries import Retries
from spendfuse_collector.reports.audit.shared import SharedHistory
from spendfuse_collector.reports.spend import Filters, check_label_names, exact_values
from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.entries import Entry, iter_entries
from spendfuse_collector.store.newest import newest_epoch_seconds

_DEFAULT_RANGE_SECONDS = 86_400


@dataclass(slots=True)
class Audit:
    since: float  # epoch seconds
    until: float | None
    findings: list[Finding]  # dearest first
    calls: int = 0
    nano_usd: int = 0
    unshaped_calls: int = 0  # chat calls from other senders: only their costs and errors are seen
    unpriced_calls: int = 0  # these count in tokens, and in no dollar figure


def audit(
    conn: Connection,
    rules: RuleSet,
    since: float | None = None,
    until: float | None = None,
    *,
    where: Filters | None = None,
) -> Audit:
    """Of the calls that ended in [since, until); with no `since`, the 24 hours to the newest.

    Raises ValueError for a label that no call has.
    """
    wanted = exact_values(where)
    check_label_names(conn, rules, wanted)
    if since is None:
        # A span from a host whose clock is ahead must not move the range off today's calls.
        end = now_epoch_seconds(conn) if until is None else until
        since = (newest_epoch_seconds(conn, end) or end) - _DEFAULT_RANGE_SECONDS
    entries: Iterable[Entry] = iter_entries(conn, since, until)
    if wanted:
        entries = (
            entry
            for entry in entries
            if all(entry.labels.get(name, "") in values for name, values in wanted.items())
        )
    result = Audit(since, until, [])
    _examine(entries, rules, result)
    return result


def _examine(entries: Iterable[Entry], rules: RuleSet, result: Audit) -> None:
    reader = CallReader(rules)
    resent, shared, retries, resumes = ResentHistory(), SharedHistory(), Retries(), Resumes()
    prefixes, loops, outliers = UncachedPrefixes(), Loops(), Outliers()
    for entry in entries:
        if not entry.requests or entry.cost_source == "cache":
            continue
        call = reader.read(entry)
        result.calls += 1
        result.nano_usd += entry.cost_nano_usd
        result.unpriced_calls += entry.cost_source == "unpriced"
        outliers.add(call)
        repeated = retries.add(call)
        if (shape := call.shape) is None:
            result.unshaped_calls += entry.operation == "chat"
            continue
        repeated |= resumes.add(call, shape)
        repeated = repeated or shared.add(call, shape)
        repeated |= resent.add(call, shape)
        repeated |= loops.add(call, shape)
        prefixes.add(call, shape, repeats_conversation=repeated)

    for kind in (resent, shared, retries, resumes, prefixes, loops, outliers):
        result.findings += kind.findings()
    result.findings.sort(key=lambda finding: (finding.nano_usd, finding.tokens), reverse=True)
