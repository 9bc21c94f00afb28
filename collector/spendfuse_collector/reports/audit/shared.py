"""`shared_history`: several nodes or branches of one run each pay for the same history."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from spendfuse.wire.shape import Shape
from spendfuse_collector.reports.audit.calls import Call, Place
from spendfuse_collector.reports.audit.findings import Finding, Tally
from spendfuse_collector.reports.audit.recent import WITHIN_A_RUN, Recent
from spendfuse_collector.words import counted

# Below this it is the question that is shared, which every node needs.
_LEAST_TOKENS_A_CALL = 250
_NAMED_NODES = 6


class _Reader(NamedTuple):
    node: str | None
    fixed_hash: int
    reply_hash: int


@dataclass(slots=True)
class _Service:
    shared: Tally = field(default_factory=Tally)
    tokens_by_place: Counter[Place] = field(default_factory=Counter)
    nodes: set[str] = field(default_factory=set)


class SharedHistory:
    def __init__(self) -> None:
        self._readers: Recent[int, _Reader] = Recent(3 * WITHIN_A_RUN)
        # One finding a service: which of several parallel nodes is the first is chance.
        self._services: defaultdict[str | None, _Service] = defaultdict(_Service)

    def add(self, call: Call, shape: Shape) -> bool:
        """Whether another node or branch of the run has already paid for this history."""
        if call.entry.input_tokens < _LEAST_TOKENS_A_CALL:
            return False
        starts = [(shape.conversation_size, shape.conversation_hash)]
        if history := shape.history:
            starts.append((history.but_last_size, history.but_last_hash))
            starts.append((history.before_reply_size, history.before_reply_hash))
        run = hash(call.entry.run_id)
        reader = _Reader(call.entry.labels.get("node"), shape.fixed_hash, shape.reply_hash)

        found = False
        for size, start in starts:
            if start and (earlier := self._readers.get(run ^ start)):
                found = _differ(earlier, reader, shape) and self._count(call, shape, size, earlier)
                break
        for _, start in starts:
            self._readers.put(run ^ start, reader)
        return found

    def _count(self, call: Call, shape: Shape, size: int, earlier: _Reader) -> bool:
        tokens = call.tokens(size)
        if tokens < _LEAST_TOKENS_A_CALL:
            return False
        service = self._services[call.place.service]
        service.shared.add(call.entry.run_id, tokens, call.input_nano_usd(shape.fixed_size, size))
        service.tokens_by_place[call.place] += round(tokens)
        if len(service.nodes) < _NAMED_NODES:
            service.nodes.update(filter(None, (earlier.node, call.entry.labels.get("node"))))
        return True

    def findings(self) -> Iterator[Finding]:
        for service in self._services.values():
            shared = service.shared
            nodes = f" The readers: {', '.join(sorted(service.nodes))}." if service.nodes else ""
            left_tokens = _LEAST_TOKENS_A_CALL * shared.calls
            yield shared.finding(
                "shared_history",
                service.tokens_by_place.most_common(1)[0][0],
                saving_nano_usd=shared.nano_usd * (1 - left_tokens / shared.tokens),
                evidence=(
                    f"{counted(shared.calls, 'call')} sent a history, of "
                    f"{shared.tokens / shared.calls:,.0f} tokens on average, that another node or "
                    f"branch of the same run had already paid for.{nodes}"
                ),
                fix=(
                    "Let one node read the history, and give the others only what they need. The "
                    f"saving is that of giving them {_LEAST_TOKENS_A_CALL} tokens each."
                ),
                code='llm.invoke([instructions, state["messages"][-1]])',
            )


def _differ(earlier: _Reader, reader: _Reader, shape: Shape) -> bool:
    if earlier.node != reader.node:
        return True
    if shape.history and shape.history.last_reply_hash == earlier.reply_hash != 0:
        return False  # an agent reading its own last step
    return shape.branch or earlier.fixed_hash != reader.fixed_hash
