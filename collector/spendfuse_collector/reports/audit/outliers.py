"""`outliers`: the few runs that cost far more than their kind."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import log

from spendfuse.rules.measures import NANO_PER_USD, format_amount
from spendfuse_collector.reports.audit.calls import Call, Place
from spendfuse_collector.reports.audit.findings import Finding, Tally, rule_text
from spendfuse_collector.reports.audit.recent import WITHIN_A_RUN, Recent
from spendfuse_collector.words import counted

_LEAST_RUNS = 8
# An outlier costs both this many times its kind's median, and that many times its 80th percentile.
_TIMES_THE_MEDIAN = 5
_TIMES_THE_P80 = 3
_BAND_RATIO = 1.1
_MAX_KINDS = 1_000


@dataclass(slots=True)
class _Band:
    """Runs within a tenth of each other's cost."""

    runs: int = 0
    tally: Tally = field(default_factory=Tally)


@dataclass(slots=True)
class _Kind:
    bands: defaultdict[int, _Band] = field(default_factory=lambda: defaultdict(_Band))
    stages: set[str | None] = field(default_factory=set)
    dearest: _Run | None = None


@dataclass(slots=True)
class _Run:
    run_id: str
    kind: _Kind
    dearest_place: Place
    dearest_call_nano_usd: int = 0
    calls: int = 0
    tokens: int = 0
    nano_usd: int = 0


class Outliers:
    """Runs are of a kind when they begin alike: in one service and stage, on one model."""

    def __init__(self) -> None:
        self._runs: Recent[str, _Run] = Recent(WITHIN_A_RUN, on_forget=_close)
        self._kinds: defaultdict[tuple[Place, str | None], _Kind] = defaultdict(_Kind)

    def add(self, call: Call) -> None:
        entry = call.entry
        run = self._runs.get(entry.run_id)
        if run is None:
            beginning = call.place, entry.labels.get("model")
            if len(self._kinds) >= _MAX_KINDS and beginning not in self._kinds:
                return
            run = _Run(entry.run_id, self._kinds[beginning], call.place)
        self._runs.put(entry.run_id, run)
        run.kind.stages.add(call.place.stage)
        run.calls += 1
        run.tokens += entry.input_tokens + entry.output_tokens
        run.nano_usd += entry.cost_nano_usd
        if entry.cost_nano_usd > run.dearest_call_nano_usd:
            run.dearest_place, run.dearest_call_nano_usd = call.place, entry.cost_nano_usd

    def findings(self) -> Iterator[Finding]:
        self._runs.forget_all()
        kinds_by_service = Counter(place.service for place, _ in self._kinds)
        for (place, _), kind in self._kinds.items():
            if finding := _finding(kind, alone=kinds_by_service[place.service] == 1):
                yield finding


def _close(run: _Run) -> None:
    if run.nano_usd > 0:
        kind = run.kind
        band = kind.bands[int(log(run.nano_usd, _BAND_RATIO))]
        band.runs += 1
        band.tally.add(run.run_id, run.tokens, run.nano_usd, run.calls)
        if kind.dearest is None or run.nano_usd > kind.dearest.nano_usd:
            kind.dearest = run


def _finding(kind: _Kind, *, alone: bool) -> Finding | None:
    bands = [band for _, band in sorted(kind.bands.items())]
    runs = sum(band.runs for band in bands)
    if runs < _LEAST_RUNS or kind.dearest is None:
        return None
    median = _cost_at(bands, (runs - 1) // 2)
    p80 = _cost_at(bands, (runs - 1) * 8 // 10)
    limit_usd = float(f"{max(_TIMES_THE_MEDIAN * median, _TIMES_THE_P80 * p80) / NANO_PER_USD:.2g}")
    limit = round(limit_usd * NANO_PER_USD)

    outliers = _Band()
    for band in bands:
        if band.tally.nano_usd / band.runs > limit:
            outliers.runs += band.runs
            outliers.tally.merge(band.tally)
    if not outliers.runs:
        return None
    place = kind.dearest.dearest_place
    # The service's other kinds of run may cost more by right.
    stages = () if alone else sorted(kind.stages, key=str)
    return outliers.tally.finding(
        "outliers",
        place,
        saving_nano_usd=outliers.tally.nano_usd - outliers.runs * limit,
        evidence=(
            f"{outliers.runs:,} of {counted(runs, 'run')} cost more than "
            f"{format_amount('usd', limit)}, where the median is "
            f"{format_amount('usd', round(median))}. The dearest cost "
            f"{format_amount('usd', kind.dearest.nano_usd)}."
        ),
        fix="Cap each run well above what a usual one costs.",
        rule=rule_text("run-cost", place, stages, "run", {"usd": limit_usd}),
    )


def _cost_at(bands: list[_Band], rank: int) -> float:
    for band in bands:
        rank -= band.runs
        if rank < 0:
            break
    return band.tally.nano_usd / band.runs
