"""What a rules file would have done to the calls in the ledger."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from pydantic import BaseModel, Field

from spendfuse.pricing.usage import Usage
from spendfuse.rules.measures import Measure, usd_text
from spendfuse.rules.model import Key, Rule, RuleSet
from spendfuse_collector.replay.calls import PlannedCall, input_bound
from spendfuse_collector.replay.engine import Effect, Replay
from spendfuse_collector.reports.times import iso_time
from spendfuse_collector.store.entries import NANOSECONDS, Entry
from spendfuse_collector.words import counted

# The ledger has model calls alone, and not their text.
UNRECORDED: tuple[Measure, ...] = (
    "messages",
    "retrieved_tokens",
    "tool_repeats",
    "node_visits",
    "branches",
)
# Stops after which the call would have been like any other, had the rules been looser.
_ORDINARY_CAUSES = ("exhausted", "unpriced", "unlabelled")
_MOST_STAND_INS = 10_000
_TOP_ACCOUNTS = 5


class AccountHit(BaseModel):
    key: dict[str, str]
    calls: int


class BacktestRow(BaseModel):
    rule: str
    action: str
    refused: int
    cut: int
    trimmed: int
    downgraded: int
    waited: int
    alerts: int = Field(description="Thresholds crossed.")
    kills: int
    accounts: int = Field(description="Those that the rule acted on, or alerted about.")
    top_accounts: list[AccountHit]
    causes: dict[str, int] = Field(description="Of the refusals and cuts.")
    saved_usd: str
    not_replayed: list[Measure] = Field(description="Measures that the ledger doesn't record.")


class BacktestReport(BaseModel):
    rows: list[BacktestRow]
    calls: int
    first_call_at: str | None
    last_call_at: str | None
    usd: str = Field(description="What the calls cost.")
    usd_under_rules: str
    let_through: int = Field(description="Refused at the time, but not under these rules.")
    notes: list[str]


class _RuleTally:
    def __init__(self) -> None:
        self.kinds: Counter[str] = Counter()
        self.causes: Counter[str] = Counter()
        self.by_account: Counter[tuple[Key, str]] = Counter()
        self.saved_nano_usd = 0


class Backtest:
    """Give it the ledger's entries in order, then ask for the report."""

    def __init__(self, rules: RuleSet) -> None:
        self._rules = rules
        self._by_name = {rule.name: rule for rule in rules.rules}
        self._replay = Replay(rules)
        self._tallies: defaultdict[str, _RuleTally] = defaultdict(_RuleTally)
        self._stand_ins: dict[tuple[str | None, ...], PlannedCall] = {}
        self._totals: Counter[str] = Counter()
        self._unseen_labels = rules.used_labels()
        self._first: float | None = None
        self._last: float | None = None

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.operation != "invoke_workflow" and (
                entry.requests or entry.outcome == "refused"
            ):
                self._play(entry)

    def report(self) -> BacktestReport:
        rows = [self._row(rule.name, rule) for rule in self._rules.rules]
        if self._rules.require:
            rows.append(self._row("require", None))
        first, last = (
            None if at is None else iso_time(int(at), self._rules.timezone)
            for at in (self._first, self._last)
        )
        return BacktestReport(
            rows=rows,
            calls=self._totals["calls"],
            first_call_at=first,
            last_call_at=last,
            usd=usd_text(self._totals["before"]),
            usd_under_rules=usd_text(self._totals["after"]),
            let_through=self._totals["let through"],
            notes=self._notes(rows),
        )

    def _play(self, entry: Entry) -> None:
        call, totals = self._planned(entry), self._totals
        if self._unseen_labels:
            self._unseen_labels = [name for name in self._unseen_labels if name not in entry.labels]
        was_refused = entry.outcome == "refused" and not entry.requests
        # A stopped call never showed its size, so the last like it stands in.
        sort = tuple(map(entry.labels.get, ("service", "stage", "node", "model")))
        if not (was_refused or entry.outcome == "cut"):
            if len(self._stand_ins) >= _MOST_STAND_INS:
                self._stand_ins.clear()
            if entry.outcome == "ok":
                self._stand_ins[sort] = call
        elif (like := self._stand_ins.get(sort)) and was_refused:
            call = replace(like, at=call.at, labels=call.labels, run_id=call.run_id)
        elif like and entry.cause == "exhausted":
            tokens = max(like.usage.output_tokens, entry.output_tokens)
            call = call.changed(self._replay.book, output_tokens=tokens)

        send = not was_refused or entry.cause in _ORDINARY_CAUSES
        effects, cost = self._replay.call(call, send=send)
        totals["calls"] += 1
        totals["before"] += entry.cost_nano_usd
        totals["after"] += cost
        if was_refused and not any(effect.kind == "refused" for effect in effects):
            totals["let through" if send else "left out"] += 1
        # Only what was really spent can have been saved.
        unspent = max((call.cost_nano_usd or 0) - entry.cost_nano_usd, 0) if entry.cause else 0
        for effect in effects:
            unreal = min(unspent, max(effect.saved_nano_usd, 0))
            unspent -= unreal
            self._tally(effect, effect.saved_nano_usd - unreal, entry)
        self._first = call.at if self._first is None else self._first
        self._last = call.at

    def _planned(self, entry: Entry) -> PlannedCall:
        book = self._replay.book
        started_ns = entry.started_ns if 0 < entry.started_ns <= entry.ended_ns else entry.ended_ns
        call = PlannedCall(
            started_ns / NANOSECONDS,
            entry.labels,
            entry.run_id,
            Usage(
                entry.input_tokens,
                entry.output_tokens,
                entry.cache_read_tokens,
                entry.cache_write_tokens,
                entry.reasoning_tokens,
            ),
            input_bound(entry),
            entry.cost_nano_usd,
            entry.operation,
            entry.output_limit,
            entry.requests or 1,
            (entry.ended_ns - started_ns) / NANOSECONDS,
            messages=0,
        )
        if entry.cost_source == "unpriced" or not entry.requests:
            call.cost_nano_usd = call.price(book) if entry.requests else None
        return call

    def _tally(self, effect: Effect, saved_nano_usd: int, entry: Entry) -> None:
        tally, rule = self._tallies[effect.rule], self._by_name.get(effect.rule)
        tally.kinds[effect.kind] += 1
        tally.saved_nano_usd += saved_nano_usd
        if effect.cause:
            tally.causes[effect.cause] += 1
        if rule is not None:
            by_run = rule.scope in ("call", "run") or rule.falls_back_to_run(entry.labels)
            account = effect.key or rule.key_for(entry.labels), entry.run_id if by_run else ""
            tally.by_account[account] += effect.kind not in ("alert", "kill")

    def _row(self, name: str, rule: Rule | None) -> BacktestRow:
        tally = self._tallies[name]
        top = heapq.nlargest(_TOP_ACCOUNTS, tally.by_account.items(), key=lambda item: item[1])
        return BacktestRow(
            rule=name,
            action=rule.action if rule else "block",
            refused=tally.kinds["refused"],
            cut=tally.kinds["cut"],
            trimmed=tally.kinds["trimmed"],
            downgraded=tally.kinds["downgraded"],
            waited=tally.kinds["waited"],
            alerts=tally.kinds["alert"],
            kills=tally.kinds["kill"],
            accounts=len(tally.by_account),
            top_accounts=[
                AccountHit(key=dict(key) | ({"run": run_id} if run_id else {}), calls=calls)
                for (key, run_id), calls in top
            ],
            causes=tally.causes,
            saved_usd=usd_text(tally.saved_nano_usd),
            not_replayed=[m for m in rule.measures if m in UNRECORDED] if rule else [],
        )

    def _notes(self, rows: list[BacktestRow]) -> list[str]:
        notes = [
            f"{row.rule}: {', '.join(row.not_replayed)} can't be replayed from the ledger."
            for row in rows
            if row.not_replayed
        ]
        notes += [
            f"None of these calls was recorded with the label {label}, so all count as lacking it."
            for label in self._unseen_labels
            if self._totals["calls"]
        ]
        for rule in self._rules.rules:
            if rule.scope == "process":
                notes.append(f"{rule.name}: all calls were replayed as one process's.")
            if rule.alert.forecast or rule.alert.spike:
                notes.append(f"{rule.name}: forecast and spike warnings are not replayed.")
        wordings = {
            "let through": "refused at the time would go through, each priced as the last like it",
            "left out": "refused at the time, for a cause that can't be replayed, stayed out",
        }
        return notes + [
            f"{counted(self._totals[count], 'call')} {wording}."
            for count, wording in wordings.items()
            if self._totals[count]
        ]
