"""`resent_history`: input that is an earlier turn's prompt and reply, sent again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from spendfuse.rules.measures import format_amount
from spendfuse.wire.shape import History, Shape
from spendfuse_collector.reports.audit.calls import Call, Place
from spendfuse_collector.reports.audit.findings import Finding, Tally, rule_text
from spendfuse_collector.reports.audit.recent import BETWEEN_RUNS, Recent
from spendfuse_collector.words import counted

_LEAST_TOKENS = 1_000
# A short reply, such as a classifier's label, also turns up among few-shot examples.
_LEAST_REPLY_TOKENS = 10
_KEPT_EXCHANGES = 4
_KEPT_STEP_MESSAGES = 20
_SUMMARY_TOKENS = 300


class _Layout(NamedTuple):
    """A prompt's messages, counted as in `History`. Alike prompts are trimmed alike."""

    past: int
    exchange: int
    steps: int
    last_step: int

    def dropped(self, room: int) -> tuple[float, float]:
        """The shares of the past and of the steps that a trim drops, with room for so many."""
        if self.steps > room:
            kept_steps = max(room // self.last_step, 1) * self.last_step
            return 1, max(1 - kept_steps / self.steps, 0)
        kept = (room - self.steps) // self.exchange * self.exchange
        return (max(1 - kept / self.past, 0) if self.past else 0), 0


@dataclass(slots=True)
class _Costs:
    calls: int = 0
    past_nano_usd: float = 0
    steps_nano_usd: float = 0
    summary_nano_usd: float = 0


@dataclass(slots=True)
class _Stage:
    input_tokens: int = 0
    resent: Tally = field(default_factory=Tally)
    layouts: defaultdict[_Layout, _Costs] = field(default_factory=lambda: defaultdict(_Costs))
    system_messages: int = 0
    trimmed_already: bool = False
    growth_tokens: float = 0
    fastest: tuple[float, str] = (0, "")
    inline: Tally = field(default_factory=Tally)
    inline_saving_nano_usd: float = 0


class ResentHistory:
    def __init__(self) -> None:
        self._seen: Recent[int, bool] = Recent(2 * BETWEEN_RUNS)  # prompts and replies
        self._stages: defaultdict[Place, _Stage] = defaultdict(_Stage)

    def add(self, call: Call, shape: Shape) -> bool:
        """Whether the call carries on an earlier one."""
        stage = self._stages[call.place]
        stage.input_tokens += call.entry.input_tokens
        history, seen = shape.history, self._seen
        carries_on = shape.inline_history
        if carries_on:
            _add_inline(stage, call, shape)
        elif history and (seen.get(history.before_reply_hash) or seen.get(history.last_reply_hash)):
            _add_turn(stage, call, shape, history)
            carries_on = True
        if shape.conversation_hash:
            seen.put(shape.conversation_hash, True)
        if shape.reply_hash and call.entry.output_tokens >= _LEAST_REPLY_TOKENS:
            seen.put(shape.reply_hash, True)
        return carries_on

    def findings(self) -> Iterator[Finding]:
        for place, stage in self._stages.items():
            if stage.resent.tokens >= _LEAST_TOKENS and (finding := _trim_finding(place, stage)):
                yield finding
            if stage.inline.tokens >= _LEAST_TOKENS:
                yield stage.inline.finding(
                    "resent_history",
                    place,
                    saving_nano_usd=stage.inline_saving_nano_usd,
                    evidence=f"{_share(stage.inline, stage)}, pasted into one message.",
                    fix=(
                        "Pass the history as messages, so that a trim rule can shorten it. The "
                        f"saving is that of keeping {_LEAST_TOKENS:,} tokens of it."
                    ),
                    code='MessagesPlaceholder("history")  # in place of "{history}"',
                )


def _add_inline(stage: _Stage, call: Call, shape: Shape) -> None:
    tokens = call.tokens(shape.resent_size)
    nano_usd = call.input_nano_usd(shape.fixed_size, shape.resent_size)
    stage.inline.add(call.entry.run_id, tokens, nano_usd)
    if tokens > _LEAST_TOKENS:
        stage.inline_saving_nano_usd += nano_usd * (1 - _LEAST_TOKENS / tokens)


def _add_turn(stage: _Stage, call: Call, shape: Shape, history: History) -> None:
    entry, start = call.entry, shape.fixed_size
    resent_nano_usd = call.input_nano_usd(start, shape.resent_size)
    stage.resent.add(entry.run_id, call.tokens(shape.resent_size), resent_nano_usd)
    stage.system_messages = max(stage.system_messages, history.system_messages)
    stage.trimmed_already |= entry.action == "trim"

    growth = call.tokens(max(shape.conversation_size - history.before_reply_size, 0))
    stage.growth_tokens += growth
    if growth > stage.fastest[0]:
        session = entry.labels.get("session")
        stage.fastest = growth, f"session {session}" if session else f"run {entry.run_id}"

    layout = _Layout(
        _coarse(history.past_messages),
        _coarse(history.exchange_messages) or 1,
        _coarse(history.steps_messages),
        _coarse(history.last_step_messages) or 1,
    )
    costs = stage.layouts[layout]
    costs.calls += 1
    costs.past_nano_usd += call.input_nano_usd(start, history.past_size)
    if history.steps_size:
        steps_start = start + shape.conversation_size - history.steps_size
        costs.steps_nano_usd += call.input_nano_usd(steps_start, history.steps_size)
    # A summary is read by each call, and written again, from the new turns, every few turns.
    rewrite = _SUMMARY_TOKENS * (call.rates.input + call.rates.output) / _KEPT_EXCHANGES
    costs.summary_nano_usd += call.scale * ((_SUMMARY_TOKENS + growth) * call.rates.input + rewrite)


def _coarse(count: int) -> int:
    """Exact up to 32, then to about 5%, so that the layouts are few."""
    spare_bits = max(count.bit_length() - 5, 0)
    return count >> spare_bits << spare_bits


def _trim_finding(place: Place, stage: _Stage) -> Finding | None:
    layouts = stage.layouts
    longest = max(layout.past // layout.exchange for layout in layouts)
    exchanges = _KEPT_EXCHANGES
    if not stage.trimmed_already:
        exchanges = min(exchanges, (longest + 1) // 2)
    with_past = [(layout, costs.calls) for layout, costs in layouts.items() if layout.past]
    exchange_messages = sum(layout.exchange * calls for layout, calls in with_past)
    room = exchanges * round(exchange_messages / (sum(calls for _, calls in with_past) or 1))
    room += min(max(layout.steps for layout in layouts), _KEPT_STEP_MESSAGES)

    trim_saving = summary_saving = 0.0
    shortened = False
    for layout, costs in layouts.items():
        past_share, steps_share = layout.dropped(room)
        shortened |= bool(layout.past and past_share) or bool(steps_share)
        saving = past_share * costs.past_nano_usd + steps_share * costs.steps_nano_usd
        trim_saving += saving
        summary_saving += max(saving - costs.summary_nano_usd, 0)
    if not shortened:
        return None

    kept = counted(exchanges, "exchange") if with_past else f"{room} messages of tool use"
    fix = f"Trim the history, keeping {kept}."
    if summary_saving >= 1:
        fix += (
            " To keep the gist of the rest, summarise it instead, which would save about "
            f"{format_amount('usd', round(summary_saving))}."
        )
    limit = {"messages": stage.system_messages + room + 1}
    return stage.resent.finding(
        "resent_history",
        place,
        saving_nano_usd=trim_saving,
        evidence=(
            f"{_share(stage.resent, stage)}. The prompt grows by "
            f"{stage.growth_tokens / stage.resent.calls:,.0f} tokens a turn, and fastest in "
            f"{stage.fastest[1]} ({stage.fastest[0]:,.0f})."
        ),
        fix=fix,
        rule=rule_text("history", place, [place.stage], "call", limit, "trim"),
    )


def _share(resent: Tally, stage: _Stage) -> str:
    return (
        f"{resent.tokens:,.0f} of {stage.input_tokens:,} input tokens "
        f"({resent.tokens / stage.input_tokens:.0%}) were earlier turns sent again"
    )
