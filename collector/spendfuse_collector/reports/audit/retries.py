"""`retries`: money spent on attempts that were thrown away."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from spendfuse.wire.shape import Shape
from spendfuse_collector.reports.audit.calls import Call, Place
from spendfuse_collector.reports.audit.findings import Finding, Tally
from spendfuse_collector.reports.audit.recent import WITHIN_A_RUN, Recent
from spendfuse_collector.words import counted

_CALLS_AN_ATTEMPT = 8


@dataclass(slots=True)
class _Attempt:
    """What is needed of a call, should a later one show that it was thrown away."""

    place: Place
    model: str | None
    ended_ns: int
    tokens: int
    nano_usd: int
    thrown_away: bool = False


@dataclass(slots=True)
class _Stage:
    thrown_away: Tally = field(default_factory=Tally)
    failed_calls: int = 0


class Retries:
    def __init__(self) -> None:
        self._by_prompt: Recent[int, _Attempt] = Recent(WITHIN_A_RUN)
        self._by_number: Recent[int, tuple[_Attempt, ...]] = Recent(WITHIN_A_RUN)
        self._stages: defaultdict[Place, _Stage] = defaultdict(_Stage)

    def add(self, call: Call) -> bool:
        """Whether the call is a retry."""
        entry, shape = call.entry, call.shape
        tokens = entry.input_tokens + entry.output_tokens
        model = entry.labels.get("model")
        attempt = _Attempt(call.place, model, entry.ended_ns, tokens, entry.cost_nano_usd)
        if entry.outcome == "error" and tokens:
            self._throw_away(attempt, entry.run_id)
            self._stages[call.place].failed_calls += 1
        elif entry.requests > 1 and entry.cost_source == "estimated":
            self._add_sdk_retries(call, tokens)
        if shape is None:
            return False

        site = entry.run_id, shape.task_hash, entry.labels.get("node")
        prompt = hash((site, shape.fixed_hash, shape.conversation_hash))
        number = hash((site, shape.attempt))
        earlier = self._by_prompt.get(prompt)
        if earlier and (
            earlier.ended_ns > entry.started_ns or not _is_retry(shape, earlier, model)
        ):
            earlier = None
        if earlier is None and shape.attempt > 1:
            # A parser's complaint, or an earlier step's new reply, changes a retry's prompt.
            before = self._by_number.get(hash((site, shape.attempt - 1))) or ()
            earlier = next((one for one in reversed(before) if not one.thrown_away), None)
        if earlier:
            self._throw_away(earlier, entry.run_id)

        self._by_prompt.put(prompt, attempt)
        alike = (*(self._by_number.get(number) or ()), attempt)
        self._by_number.put(number, alike[-_CALLS_AN_ATTEMPT:])
        return earlier is not None

    def _add_sdk_retries(self, call: Call, tokens: int) -> None:
        """An error status is free. Only a request that got no answer makes the cost an estimate."""
        entry, stage = call.entry, self._stages[call.place]
        failed = entry.requests - 1
        share = failed / entry.requests
        stage.thrown_away.add(entry.run_id, tokens * share, entry.cost_nano_usd * share, failed)
        stage.failed_calls += failed

    def _throw_away(self, attempt: _Attempt, run_id: str) -> None:
        if attempt.tokens and not attempt.thrown_away:
            self._stages[attempt.place].thrown_away.add(run_id, attempt.tokens, attempt.nano_usd)
        attempt.thrown_away = True

    def findings(self) -> Iterator[Finding]:
        for place, stage in self._stages.items():
            tally, failed = stage.thrown_away, stage.failed_calls
            answered = tally.calls - failed
            reasons = {
                "got a reply and then had to be made again": answered,
                "failed after the provider had begun to bill": failed,
            }
            if answered >= failed:
                fix = "Have the provider keep to the format, so that no parser rejects a reply."
                code = 'llm.with_structured_output(Answer, method="json_schema")'
            else:
                fix = "A call that times out is still billed. Allow it longer, and retry less."
                code = "init_chat_model(model, timeout=120, max_retries=1)"
            parts = [f"{counted(calls, 'call')} {why}" for why, calls in reasons.items() if calls]
            yield tally.finding(
                "retries",
                place,
                saving_nano_usd=tally.nano_usd,
                evidence=f"{', and '.join(parts)}.",
                fix=fix,
                code=code,
            )


def _is_retry(shape: Shape, earlier: _Attempt, model: str | None) -> bool:
    """Of a call that repeats an earlier one's prompt. Sampling and comparing models do so too."""
    if shape.attempt > 1:
        return True
    # LangGraph's `RetryPolicy` leaves no mark, but runs the same task again.
    return bool(shape.task_hash) and not shape.branch and earlier.model == model
