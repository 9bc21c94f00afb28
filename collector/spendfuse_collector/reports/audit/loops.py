"""`loops`: runs that repeat a tool call or a node."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from spendfuse.wire.shape import Shape
from spendfuse_collector.reports.audit.calls import Call, Place
from spendfuse_collector.reports.audit.findings import Finding, Tally, rule_text
from spendfuse_collector.reports.audit.recent import WITHIN_A_RUN, Recent
from spendfuse_collector.words import counted


class _Loop(NamedTuple):
    measure: str
    limit: int  # more than this is a loop
    deed: str


_SAME_TOOL_CALL = _Loop("tool_repeats", 2, "ran one tool with the same arguments")
_CYCLE = _Loop("node_visits", 4, "went through one node")
# An agent comes back to its model after every tool, and that is how it gets on.
_LONG_AGENT = _Loop("node_visits", 20, "went from a tool back to the model")


@dataclass(slots=True)
class _Service:
    looping: Tally = field(default_factory=Tally)
    tokens_by_place: Counter[Place] = field(default_factory=Counter)
    runs: int = 0
    most_rounds: int = 0


class Loops:
    def __init__(self) -> None:
        # One finding a service, as one cycle goes through many stages.
        self._services: defaultdict[tuple[str | None, _Loop], _Service] = defaultdict(_Service)
        self._counted_runs: Recent[tuple[str, _Loop], bool] = Recent(WITHIN_A_RUN)

    def add(self, call: Call, shape: Shape) -> bool:
        """Whether the call was made after its run had begun to loop."""
        if shape.tool_repeats > _SAME_TOOL_CALL.limit:
            loop, rounds = _SAME_TOOL_CALL, shape.tool_repeats
        else:
            after_tool = shape.history is not None and shape.history.last_step_messages > 1
            loop, rounds = _LONG_AGENT if after_tool else _CYCLE, shape.node_visits
            if rounds <= loop.limit:
                return False
        service = self._services[call.place.service, loop]
        service.tokens_by_place[call.place] += call.entry.input_tokens + call.entry.output_tokens
        service.looping.add_whole(call)
        service.most_rounds = max(service.most_rounds, rounds)
        run = call.entry.run_id, loop
        service.runs += not self._counted_runs.get(run)
        self._counted_runs.put(run, True)
        return True

    def findings(self) -> Iterator[Finding]:
        for (name, loop), service in self._services.items():
            tally = service.looping
            yield tally.finding(
                "loops",
                service.tokens_by_place.most_common(1)[0][0],
                saving_nano_usd=tally.nano_usd,
                evidence=(
                    f"{counted(service.runs, 'run')} {loop.deed} more than {loop.limit} times, at "
                    f"worst {service.most_rounds}, and made {counted(tally.calls, 'call')} from "
                    "then on."
                ),
                fix="Stop a run when it gets that far.",
                rule=rule_text(
                    loop.measure, Place(name, None), (), "run", {loop.measure: loop.limit}
                ),
            )
