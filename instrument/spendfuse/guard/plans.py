"""Which limits apply to a set of labels, worked out once for all the calls that share them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from spendfuse.rules.matching import matches
from spendfuse.rules.measures import BILLED_MEASURES, Measure
from spendfuse.rules.model import Rule, RuleSet
from spendfuse.wire.kills import RUN, Kill

_INDEX = {measure: index for index, measure in enumerate(BILLED_MEASURES)}


class Claim:
    """One limit of one rule, as it applies to some labels."""

    __slots__ = ("holds", "index", "key", "limit", "measure", "rule", "scope", "slot", "thresholds")

    def __init__(self, rule: Rule, labels: Mapping[str, str], measure: Measure, limit: int) -> None:
        self.rule = rule
        self.key = rule.key_for(labels)
        self.measure = measure
        self.index = _INDEX.get(measure, -1)
        self.limit = limit
        self.scope = "run" if rule.falls_back_to_run(labels) else rule.scope
        self.holds = rule.holds_money or rule.action == "trim"
        # Names the account among those of a run or process. An edited limit keeps what is spent.
        self.slot = (rule.name, self.key, measure, rule.window)
        # The collector watches a shared account's thresholds; a local one's only we can see.
        self.thresholds: Sequence[float] = ()
        if self.scope != "shared":
            self.thresholds = rule.alert.at or ((100,) if rule.action == "alert" else ())

    def crossed(self, before: int, after: int) -> list[str]:
        """The thresholds passed between two totals, as `spendfuse.crossed` states them."""
        return [
            f"{percent:g} {self.measure} {self.rule.name}"
            for percent in self.thresholds
            if before * 100 < max(self.limit * percent, 1) <= after * 100
        ]


class Terms:
    """Limits, sorted by the step of a call that needs them."""

    __slots__ = ("accounts", "counts", "downgrades", "per_call", "watched")

    def __init__(self, rules: Iterable[Rule], labels: Mapping[str, str]) -> None:
        self.accounts: list[Claim] = []  # on billed measures
        self.downgrades: list[Claim] = []  # those of `accounts` that switch models
        self.counts: dict[Measure, list[Claim]] = {}  # loops, branches and time, by measure
        self.per_call: dict[Measure, list[Claim]] = {}  # sizes, the tightest first
        self.watched: list[Claim] = []  # sizes that alert
        for rule in rules:
            if rule.applies(labels):
                for measure, limit in rule.limits_for(labels).items():
                    self._file(Claim(rule, labels, measure, limit))
        for claims in self.per_call.values():
            claims.sort(key=lambda claim: (claim.limit, claim.rule.action != "trim"))

    def _file(self, claim: Claim) -> None:
        if claim.scope == "call" and claim.measure not in ("usd", "tokens"):
            if claim.holds:
                self.per_call.setdefault(claim.measure, []).append(claim)
            if claim.thresholds:
                self.watched.append(claim)
        elif claim.index < 0:
            self.counts.setdefault(claim.measure, []).append(claim)
        elif claim.scope != "shared" or claim.rule.action != "alert":
            self.accounts.append(claim)
            if claim.rule.action == "downgrade":
                self.downgrades.append(claim)


class Plan(Terms):
    """All that the rules and kills in force say about one set of labels."""

    __slots__ = ("kills", "labels", "memo", "missing_label", "operation", "trims", "version")

    def __init__(
        self,
        rules: RuleSet,
        kills: Sequence[Kill],
        operation: str,
        labels: Mapping[str, str],
        version: int,
    ) -> None:
        super().__init__(rules.rules, labels)
        self.operation = operation
        self.labels = labels
        self.version = version
        self.memo: dict[str, Any] = {}
        self.kills = [kill for kill in kills if RUN in kill.match or kill.hits(labels, "")]
        self.missing_label = next(
            (
                (label, values)
                for label, values in rules.require.items()
                if not matches({label: values}, labels)
                # Without a model it is a question about calls to come, which will have these.
                and ("model" in labels or label not in ("model", "provider", "stage", "node"))
            ),
            None,
        )
        self.trims = {
            claim.measure: claim
            for claims in (self.accounts, *self.per_call.values())
            for claim in reversed(claims)
            if claim.rule.action == "trim"
        }
