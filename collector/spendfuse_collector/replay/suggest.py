"""A rules file made from real use: limits with headroom above the 99th percentile."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import yaml
from pydantic import BaseModel, Field

from spendfuse.guard.demand import LEAST_OUTPUT_TOKENS
from spendfuse.pricing.book import PriceBook
from spendfuse.rules.measures import MAX_AMOUNT, Measure, format_amount, json_amount
from spendfuse.rules.model import RuleSet
from spendfuse.rules.problems import printable
from spendfuse.rules.windows import window_bounds
from spendfuse_collector.replay.calls import input_bound
from spendfuse_collector.store.entries import Entry

HEADROOM = 2
_FEW_SAMPLES = 100
_MOST_OPEN_ACCOUNTS = 200_000
_MOST_UNPRICED_MODELS = 20
_LEAST_LIMITS: dict[Measure, int] = {"usd": 10**7, "output_tokens": LEAST_OUTPUT_TOKENS, "calls": 5}
# What makes the suggested rules read labels and prices as the ledger's calls did.
_CARRIED_KEYS = ("timezone", "labels", "providers", "prices")

Figure = str | int | float


class SuggestedLimit(BaseModel):
    rule: str
    measure: Measure
    samples: int
    p50: Figure
    p90: Figure
    p99: Figure
    max: Figure
    limit: Figure
    over_limit: int = Field(description="The samples that are above the limit.")


class Suggestion(BaseModel):
    rows: list[SuggestedLimit]
    calls: int
    text: str = Field(description="The rules file.")


class Distribution:
    """Amounts, rounded up to three digits so that any number of them takes little memory."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self.largest = 0

    def __len__(self) -> int:
        return self._counts.total()

    def add(self, amount: int) -> None:
        step = 10 ** (len(str(amount)) - 3) if amount > 999 else 1
        self._counts[-(-amount // step) * step] += 1
        self.largest = max(self.largest, amount)

    def percentile(self, percent: int) -> int:
        amounts = sorted(self._counts)
        ranks = list(itertools.accumulate(self._counts[amount] for amount in amounts))
        if not ranks:
            return 0
        return min(amounts[bisect.bisect_left(ranks, ranks[-1] * percent / 100)], self.largest)

    def above(self, limit: int) -> int:
        return sum(count for amount, count in self._counts.items() if amount > limit)


class _Accounts:
    """The totals of runs, sessions or tenant-days. The longest idle count as finished."""

    def __init__(self) -> None:
        self._open: OrderedDict[Hashable, tuple[int, int, int]] = OrderedDict()
        self.usd, self.tokens, self.calls = Distribution(), Distribution(), Distribution()

    def add(self, name: Hashable, entry: Entry) -> None:
        usd, tokens, calls = self._open.pop(name, (0, 0, 0))
        tokens += entry.input_tokens + entry.output_tokens
        self._open[name] = usd + entry.cost_nano_usd, tokens, calls + entry.requests
        if len(self._open) > _MOST_OPEN_ACCOUNTS:
            self.finish(1)

    def finish(self, most: int = _MOST_OPEN_ACCOUNTS) -> None:
        for _ in range(min(most, len(self._open))):
            usd, tokens, calls = self._open.popitem(last=False)[1]
            self.usd.add(usd)
            self.tokens.add(tokens)
            self.calls.add(calls)


class _Draft(NamedTuple):
    name: str
    noun: str
    keys: tuple[str, ...]  # its lines of YAML, before the limit
    observed: dict[Measure, Distribution]


class Survey:
    """Give it the ledger's entries in order, then ask for the suggestion."""

    def __init__(self, rules: RuleSet) -> None:
        self._rules = rules
        self._book = PriceBook(rules)
        self._input_tokens, self._output_tokens = Distribution(), Distribution()
        self._runs, self._sessions, self._tenant_days = _Accounts(), _Accounts(), _Accounts()
        # The room that a call must find before it is sent.
        self._needs: dict[Measure, Distribution] = {"usd": Distribution(), "tokens": Distribution()}
        self._unpriced_models: set[str] = set()

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.requests and entry.operation != "invoke_workflow":
                self._add(entry)

    def report(self) -> Suggestion:
        calls = len(self._input_tokens)
        lines = [
            f"# Suggested from {calls:,} calls. Each limit is at least {HEADROOM} times the 99th",
            "# percentile, rounded up. Try it on the same calls with `spendfuse backtest FILE`.",
            "",
        ]
        if self._unpriced_models:
            lines += [
                "# A `usd` rule refuses a model that has no price, so the limits are in tokens.",
                "# Add these under `prices` to limit dollars:",
                *(f"#   {printable(model)}" for model in sorted(self._unpriced_models)),
                "",
            ]
        carried = {
            key: value for key, value in self._rules.to_wire().items() if key in _CARRIED_KEYS
        }
        if carried:
            lines.append(yaml.safe_dump(carried, sort_keys=False, default_flow_style=False))
        rows: list[SuggestedLimit] = []
        drafts = list(self._drafts())
        lines.append("rules:" if drafts else "rules: []")
        for draft in drafts:
            lines += self._write(draft, rows)
        return Suggestion(rows=rows, calls=calls, text="\n".join(lines).rstrip() + "\n")

    def _add(self, entry: Entry) -> None:
        labels = entry.labels
        self._input_tokens.add(entry.input_tokens)
        if entry.operation != "embeddings":
            self._output_tokens.add(entry.output_tokens)
        self._runs.add(entry.run_id, entry)
        if session := labels.get("session"):
            self._sessions.add((labels.get("tenant"), session), entry)
        if tenant := labels.get("tenant"):
            day = window_bounds("day", self._rules.timezone, entry.ended_epoch_seconds)
            self._tenant_days.add((tenant, day), entry)

        bound, model = input_bound(entry), labels.get("model", "")
        self._needs["tokens"].add(bound + LEAST_OUTPUT_TOKENS)
        writes = entry.cache_write_tokens > 0
        provider = labels.get("provider", "")
        if rates := self._book.rates(
            provider, model, None, bound, cache_writes=writes, media=False
        ):
            need = bound * rates.input_nano + LEAST_OUTPUT_TOKENS * rates.output_nano
            self._needs["usd"].add(math.ceil(need) + rates.request_nano)
        # No rule refuses another sender's calls, so its cost is all that is needed of those.
        elif (entry.ours or entry.cost_source == "unpriced") and len(
            self._unpriced_models
        ) < _MOST_UNPRICED_MODELS:
            self._unpriced_models.add(model)

    def _drafts(self) -> Iterator[_Draft]:
        for accounts in (self._runs, self._sessions, self._tenant_days):
            accounts.finish()

        def spend(accounts: _Accounts) -> dict[Measure, Distribution]:
            if self._unpriced_models or not accounts.usd.largest:
                return {"tokens": accounts.tokens}
            return {"usd": accounts.usd}

        sizes: dict[Measure, Distribution] = {
            "input_tokens": self._input_tokens,
            "output_tokens": self._output_tokens,
        }
        run_calls: dict[Measure, Distribution] = {"calls": self._runs.calls}
        for name, noun, keys, observed in (
            ("call-size", "calls", ("per: call",), sizes),
            ("request", "runs", ("per: run",), spend(self._runs) | run_calls),
            # Without `match`, calls that lack the label would be held to these limits too.
            (
                "conversation",
                "sessions",
                ("per: session", 'match: {session: "*"}'),
                spend(self._sessions),
            ),
            (
                "tenant-daily",
                "tenant-days",
                ("per: tenant", 'match: {tenant: "*"}', "window: day"),
                spend(self._tenant_days),
            ),
        ):
            if seen := {
                measure: amounts for measure, amounts in observed.items() if amounts.largest
            }:
                yield _Draft(name, noun, keys, seen)

    def _write(self, draft: _Draft, rows: list[SuggestedLimit]) -> list[str]:
        lines = [f"  - name: {draft.name}", *(f"    {key}" for key in draft.keys), "    limit:"]
        for measure, amounts in draft.observed.items():
            figures = {f"p{percent}": amounts.percentile(percent) for percent in (50, 90, 99)}
            figures["max"] = amounts.largest
            need = self._needs[measure].percentile(99) if measure in self._needs else 0
            least = max(
                HEADROOM * figures["p99"], figures["p99"] + need, _LEAST_LIMITS.get(measure, 1)
            )
            limit = _round_up(least)
            over, samples = amounts.above(limit), len(amounts)
            shown = ", ".join(f"{name} {format_amount(measure, n)}" for name, n in figures.items())
            remark = "; too few to trust" if samples < _FEW_SAMPLES else ""
            lines += [
                f"      # {samples:,} {draft.noun}: {shown}; {over:,} above the limit{remark}",
                f"      {measure}: {json_amount(measure, limit)}",
            ]
            rows.append(
                SuggestedLimit(
                    rule=draft.name,
                    measure=measure,
                    samples=samples,
                    limit=json_amount(measure, limit),
                    over_limit=over,
                    **{name: json_amount(measure, n) for name, n in figures.items()},
                )
            )
        return [*lines, ""]


def _round_up(amount: int) -> int:
    """To a figure that a person would choose: 15, 20, 25, 30, 40, ..."""
    unit: int = 10 ** max(len(str(amount)) - 2, 0)
    steps = (5, 10, 15, 20, 25, 30, 40, 50, 60, 80, 100)
    return min(next(step * unit for step in steps if step * unit >= amount), MAX_AMOUNT)
