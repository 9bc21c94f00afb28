"""What `spendfuse run` prints when its command has ended."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from spendfuse.rules.measures import NANO_PER_USD
from spendfuse_collector.cli.output import safe_text
from spendfuse_collector.store.entries import Entry
from spendfuse_collector.words import counted

_LABELS = ("model", "stage", "tenant")
_MOST_ROWS = 8
_LONGEST_NAME = 40
_NONE = "(none)"

_CAUSES = {
    "exhausted": "the budget was spent",
    "too_large": "too large for the limit",
    "loop": "a runaway loop",
    "deadline": "out of time",
    "busy": "other calls held the budget",
    "offline": "the collector did not answer",
    "unpriced": "the model has no price",
    "unlabelled": "a required label was missing",
    "killed": "see `spendfuse kill --list`",
}
_RULELESS = {"killed": "kill switch", "unlabelled": "require"}
_SHAPED = {"trim": "trimmed", "downgrade": "downgraded"}


@dataclass
class _Totals:
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    nano_usd: int = 0
    estimated_nano_usd: int = 0
    unpriced: int = 0

    def add(self, other: "_Totals", sign: int = 1) -> None:
        for name, amount in vars(other).items():
            vars(self)[name] += sign * amount


class Summary:
    """Adds up the calls that one collector takes in."""

    def __init__(self) -> None:
        self._all = _Totals()
        self._cached = 0
        self._by: dict[str, defaultdict[str, _Totals]] = {
            label: defaultdict(_Totals) for label in _LABELS
        }
        # By (rule, noun, what was done, why): how often, for each tenant.
        self._events: defaultdict[tuple[str, str, str, str], Counter[str]] = defaultdict(Counter)

    def observe(self, new: Sequence[Entry], taken_back: Sequence[Entry]) -> None:
        for sign, entries in ((1, new), (-1, taken_back)):
            for entry in entries:
                self._count(entry, sign)
        for entry in new:
            for event in _events_of(entry):
                self._events[event][entry.labels.get("tenant", "")] += 1

    def text(self, console: Console) -> str:
        with console.capture() as captured:
            self._print(console)
        return "\n".join(line.rstrip() for line in captured.get().splitlines())

    def _print(self, console: Console) -> None:
        total = self._all
        console.print()
        if not (total.calls or self._events or self._cached):
            console.print(
                Text.assemble(("Spendfuse", "bold"), ": no LangChain model call was made.")
            )
            return
        console.print(
            Text.assemble(
                ("Spendfuse", "bold"),
                ": spent ",
                (self._dollars(total.nano_usd), "bold green"),
                f" on {counted(total.calls, 'model call')}",
            )
        )
        if total.calls:
            console.print()
            console.print(self._spend_table(bars=console.width >= 80))
        if self._events:
            console.print()
            console.print(self._events_table())
        console.print()
        for note in self._notes():
            console.print(Text(note, "yellow"), soft_wrap=True)
        more = "More: spendfuse report, spendfuse audit, or spendfuse serve for the dashboard."
        console.print(Text(more, "dim"), soft_wrap=True)

    def _count(self, entry: Entry, sign: int) -> None:
        calls, _, unpriced, input_tokens, output_tokens, cost, estimated = entry.figures
        self._cached += sign * (entry.cost_source == "cache")
        if calls:
            one = _Totals(calls, input_tokens, output_tokens, cost, estimated, unpriced)
            self._all.add(one, sign)
            for label, values in self._by.items():
                values[entry.labels.get(label, _NONE)].add(one, sign)

    def _cost(self, totals: _Totals) -> str:
        if totals.unpriced and not totals.nano_usd:
            return "unpriced"
        return self._dollars(totals.nano_usd)

    def _dollars(self, nano_usd: int) -> str:
        """All with the decimals that the total needs, so that their points line up."""
        digits = len(str(self._all.nano_usd or NANO_PER_USD))
        decimals = 2 if digits > 9 else min(max(12 - digits, 4), 9)
        least = NANO_PER_USD // 10**decimals
        shown = Decimal(max(nano_usd, least) if nano_usd else 0) / NANO_PER_USD
        return f"{'<' * (0 < nano_usd < least)}${shown:,.{decimals}f}"

    def _spend_table(self, *, bars: bool) -> Table:
        table = _table("left", "right", "right", "right", "right")
        for label, values in self._by.items():
            if label != "model" and set(values) == {_NONE}:
                continue
            if table.row_count:
                table.add_row()
            figures = () if table.row_count else ("Calls", "Tokens in", "Tokens out", "Cost")
            table.add_row(*(Text(heading, "bold") for heading in (f"By {label}", *figures)))
            for name, totals in _dearest(values):
                share = totals.nano_usd / (self._all.nano_usd or 1)
                table.add_row(
                    _name(name),
                    f"{totals.calls:,}",
                    f"{totals.input_tokens:,}",
                    f"{totals.output_tokens:,}",
                    self._cost(totals),
                    *([_bar(share)] if bars else []),
                )
        return table

    def _events_table(self) -> Table:
        table = _table("left", "left")
        table.add_row(Text("Rule", "bold"), Text("What it did", "bold"))
        for (rule, noun, done, why), tenants in sorted(self._events.items()):
            what = f"{done} {counted(tenants.total(), noun)}"
            named = [_name(tenant).plain.strip() for tenant, _ in tenants.most_common(4) if tenant]
            if len(named) > 3:
                what += f" of {len(tenants):,} tenants"
            elif named:
                what += f" of {', '.join(named)}"
            style = "yellow" if done in (*_SHAPED.values(), "warned of") else "red"
            table.add_row(_name(rule), Text.assemble((what, style), f": {why}" if why else ""))
        return table

    def _notes(self) -> list[str]:
        notes = []
        if estimated := self._all.estimated_nano_usd:
            notes.append(
                f"{self._dollars(estimated)} of it is estimated: "
                "the provider sent no usage for some calls."
            )
        if unpriced := [model for model, totals in self._by["model"].items() if totals.unpriced]:
            notes.append(
                f"Not in the total: {counted(self._all.unpriced, 'call')} with no price. "
                f"Add {safe_text(', '.join(unpriced[:_MOST_ROWS]))} under `prices` in the rules."
            )
        if self._cached:
            notes.append(f"LangChain's cache answered {counted(self._cached, 'call')} for free.")
        return notes


def _events_of(entry: Entry) -> list[tuple[str, str, str, str]]:
    events = []
    if entry.cause:
        rule = entry.rule or _RULELESS.get(entry.cause, "(no rule)")
        why = _CAUSES.get(entry.cause, safe_text(entry.cause))
        if entry.operation == "invoke_workflow":
            events.append((rule, "run", "stopped", why))
        else:
            events.append((rule, "call", "refused" if entry.outcome == "refused" else "cut", why))
    elif entry.rule and entry.action in _SHAPED:
        events.append((entry.rule, "call", _SHAPED[entry.action], ""))
    for crossing in entry.crossed:
        percent, _, rest = safe_text(crossing).partition(" ")
        measure, _, rule = rest.partition(" ")
        events.append((rule, "call", "warned of", f"{percent}% of its {measure} limit"))
    return events


def _dearest(values: dict[str, _Totals]) -> list[tuple[str, _Totals]]:
    rows = sorted(values.items(), key=lambda row: (-row[1].nano_usd, -row[1].calls, row[0]))
    if len(rows) <= _MOST_ROWS:
        return rows
    rest = _Totals()
    for _, totals in rows[_MOST_ROWS - 1 :]:
        rest.add(totals)
    return [*rows[: _MOST_ROWS - 1], (f"({len(rows) - _MOST_ROWS + 1:,} others)", rest)]


def _table(*alignments: Literal["left", "right"]) -> Table:
    table = Table.grid(padding=(0, 3))
    for alignment in alignments:
        table.add_column(justify=alignment, no_wrap=alignment == "right", overflow="fold")
    return table


def _bar(share: float) -> ProgressBar:
    return ProgressBar(
        1, share, width=12, style="grey23", complete_style="green", finished_style="green"
    )


def _name(value: str) -> Text:
    """As `Text`, in which a label's brackets are not markup."""
    text = Text(f"  {safe_text(value)}")
    text.truncate(_LONGEST_NAME, overflow="ellipsis")
    return text
