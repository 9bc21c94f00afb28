"""What the audit reports, and the running totals that a finding is made from."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import yaml

from spendfuse.rules.matching import literal
from spendfuse_collector.reports.audit.calls import Call, Place

Kind = Literal[
    "resent_history",
    "shared_history",
    "retries",
    "repeated_on_resume",
    "uncached_prefix",
    "loops",
    "outliers",
]

TITLES: dict[Kind, str] = {
    "resent_history": "History is sent again on every turn",
    "shared_history": "Several nodes pay for the same history",
    "retries": "Attempts are paid for and thrown away",
    "repeated_on_resume": "Calls are made again on resume",
    "uncached_prefix": "A stable prefix is paid at the full rate",
    "loops": "Runs go round in loops",
    "outliers": "A few runs cost far more than their kind",
}
_EXAMPLE_RUNS = 3


@dataclass(frozen=True, slots=True)
class Finding:
    kind: Kind
    service: str | None
    stage: str | None
    calls: int
    tokens: int
    nano_usd: int  # spent on what was found
    saving_nano_usd: int  # of that, what the fix would have saved
    evidence: str
    fix: str
    rule: str | None  # YAML, for the `rules` list
    code: str | None  # a line of Python
    run_ids: Sequence[str]

    @property
    def title(self) -> str:
        return TITLES[self.kind]


@dataclass(slots=True)
class Tally:
    calls: int = 0
    tokens: float = 0
    nano_usd: float = 0
    # The runs with the dearest single additions, as examples.
    _examples: dict[str, float] = field(default_factory=dict)
    _least_example: float = -1

    def add(self, run_id: str, tokens: float, nano_usd: float, calls: int = 1) -> None:
        self.calls += calls
        self.tokens += tokens
        self.nano_usd += nano_usd
        if nano_usd > self._least_example:
            examples = self._examples
            examples[run_id] = max(nano_usd, examples.get(run_id, 0))
            if len(examples) > _EXAMPLE_RUNS:
                self._least_example = examples.pop(min(examples, key=examples.__getitem__))

    def add_whole(self, call: Call) -> None:
        entry = call.entry
        self.add(entry.run_id, entry.input_tokens + entry.output_tokens, entry.cost_nano_usd)

    def merge(self, other: Tally) -> None:
        for run_id, nano_usd in other._examples.items():
            self._examples[run_id] = max(nano_usd, self._examples.get(run_id, 0))
        self.calls += other.calls
        self.tokens += other.tokens
        self.nano_usd += other.nano_usd

    def finding(
        self,
        kind: Kind,
        place: Place,
        *,
        saving_nano_usd: float,
        evidence: str,
        fix: str,
        rule: str | None = None,
        code: str | None = None,
    ) -> Finding:
        examples = sorted(self._examples.items(), key=lambda item: item[1], reverse=True)
        telling = [run_id for run_id, nano_usd in examples if nano_usd >= examples[0][1] / 10]
        return Finding(
            kind,
            place.service,
            place.stage,
            self.calls,
            round(self.tokens),
            round(self.nano_usd),
            round(min(max(saving_nano_usd, 0), self.nano_usd)),
            evidence,
            fix,
            rule,
            code,
            telling[:_EXAMPLE_RUNS],
        )


def rule_text(
    purpose: str,
    place: Place,
    stages: Sequence[str | None],
    per: str,
    limit: Mapping[str, object],
    action: str | None = None,
) -> str:
    """A rule for the place's service: for these stages of it, or with none, for all of it."""
    match: dict[str, object] = {"service": _glob(place.service)} if place.service else {}
    if stages:
        globs = [_glob(stage or "") for stage in stages]
        match["stage"] = globs if len(globs) > 1 else globs[0]
    words = re.findall(r"[a-z0-9]+", f"{purpose} {place.service or ''} {place.stage or ''}".lower())
    name = "-".join(words)[:60].rstrip("-")
    rule = {"name": name, "per": per, "match": match, "limit": dict(limit), "action": action}
    return yaml.safe_dump(
        [{key: value for key, value in rule.items() if value}],
        sort_keys=False,
        default_flow_style=None,
        width=1_000,
    ).rstrip()


def _glob(value: str) -> str:
    """Matches the value alone. A rules file would take `${` for a variable."""
    return literal(value).replace("${", "[$]{")
