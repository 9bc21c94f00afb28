"""Reads the ledger once, oldest call first, and ranks what each kind of finding makes of it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

from spendfuse.rules.model import RuleSet
from spendfuse_collector.reports.audit.calls import Call, CallReader
from spendfuse_collector.reports.audit.findings import Finding
from spendfuse_collector.reports.audit.loops import Loops
from spendfuse_collector.reports.audit.outliers import Outliers
from spendfuse_collector.reports.audit.prefixes import UncachedPrefixes
from spendfuse_collector.reports.audit.resent import ResentHistory
from spendfuse_collector.reports.audit.resumes import Resumes
from spendfuse_collector.reports.audit.retries import Retries
from spendfuse_collector.reports.audit.shared import SharedHistory
from spendfuse_collector.reports.scan import scan
from spendfuse_collector.reports.spend import Filters, check_label_names, exact_values
from spendfuse_collector.service import Collector
from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.entries import Entry
from spendfuse_collector.store.newest import newest_epoch_seconds

_DEFAULT_RANGE_SECONDS = 86_400


@dataclass(slots=True)
class Audit:
    since: float  # epoch seconds
    until: float | None
    findings: list[Finding]  # dearest first
    calls: int = 0
    nano_usd: int = 0
    unshaped_calls: int = 0  # chat calls with no shape: only their costs and errors are seen
    unpriced_calls: int = 0  # these count in tokens, and in no dollar figure


async def audit(
    collector: Collector,
    since: float | None = None,
    until: float | None = None,
    *,
    where: Filters | None = None,
    is_abandoned: Callable[[], Awaitable[bool]] | None = None,
) -> Audit:
    """Of the calls that ended in [since, until); with no `since`, the 24 hours to the newest.

    Raises ValueError for a label that no call has.
    """
    wanted = exact_values(where)
    await collector.db.read(check_label_names, collector.rules, wanted)
    if since is None:
        since = await collector.db.read(_default_since, until)
    auditor = _Auditor(collector.rules, wanted, Audit(since, until, []))
    await scan(collector, since, until, auditor.take, is_abandoned)
    return await asyncio.to_thread(auditor.finish)


def _default_since(conn: Connection, until: float | None) -> float:
    # A span from a host whose clock is ahead must not move the range off today's calls.
    end = now_epoch_seconds(conn) if until is None else until
    return (newest_epoch_seconds(conn, end) or int(end)) - _DEFAULT_RANGE_SECONDS


class _Auditor:
    def __init__(self, rules: RuleSet, wanted: Mapping[str, Sequence[str]], result: Audit) -> None:
        self._wanted = wanted
        self._result = result
        self._reader = CallReader(rules)
        self._resent = ResentHistory()
        self._shared = SharedHistory()
        self._retries = Retries()
        self._resumes = Resumes()
        self._prefixes = UncachedPrefixes()
        self._loops = Loops()
        self._outliers = Outliers()

    def take(self, entries: Sequence[Entry]) -> None:
        for name, values in self._wanted.items():
            entries = [entry for entry in entries if entry.labels.get(name, "") in values]
        for entry in entries:
            if entry.requests and entry.cost_source != "cache":
                self._add(self._reader.read(entry))

    def _add(self, call: Call) -> None:
        entry, shape, result = call.entry, call.shape, self._result
        result.calls += 1
        result.nano_usd += entry.cost_nano_usd
        result.unpriced_calls += entry.cost_source == "unpriced"
        self._outliers.add(call)
        repeats = self._retries.add(call)
        if shape is None:
            result.unshaped_calls += entry.operation == "chat"
            return
        repeats |= self._resumes.add(call, shape)
        repeats = repeats or self._shared.add(call, shape)
        repeats |= self._resent.add(call, shape)
        repeats |= self._loops.add(call, shape)
        self._prefixes.add(call, shape, repeats_conversation=repeats)

    def finish(self) -> Audit:
        self._result.findings = sorted(
            (
                *self._resent.findings(),
                *self._shared.findings(),
                *self._retries.findings(),
                *self._resumes.findings(),
                *self._prefixes.findings(),
                *self._loops.findings(),
                *self._outliers.findings(),
            ),
            key=lambda finding: (finding.nano_usd, finding.tokens),
            reverse=True,
        )
        return self._result
