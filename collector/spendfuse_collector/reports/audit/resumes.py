"""`repeated_on_resume`: calls made again because they stand before an `interrupt()`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from spendfuse.wire.shape import Shape
from spendfuse_collector.reports.audit.calls import Call, Place
from spendfuse_collector.reports.audit.findings import Finding, Tally
from spendfuse_collector.reports.audit.recent import BETWEEN_RUNS, Recent
from spendfuse_collector.words import counted


@dataclass(slots=True)
class _Task:
    run_id: str
    calls: int = 0  # in that run
    earlier_calls: int = 0  # in the run before it


class Resumes:
    """A resume is a new run that starts the interrupted task again from its first line."""

    def __init__(self) -> None:
        self._tasks: Recent[int, _Task] = Recent(BETWEEN_RUNS)
        self._stages: defaultdict[Place, Tally] = defaultdict(Tally)

    def add(self, call: Call, shape: Shape) -> bool:
        """Whether an earlier run had already made this call."""
        entry = call.entry
        if not shape.task_hash or entry.outcome != "ok":
            return False
        task = self._tasks.get(shape.task_hash)
        if task is None or task.run_id != entry.run_id:
            task = _Task(entry.run_id, earlier_calls=task.calls if task else 0)
            self._tasks.put(shape.task_hash, task)
        task.calls += 1
        if task.calls > task.earlier_calls:
            return False
        self._stages[call.place].add_whole(call)
        return True

    def findings(self) -> Iterator[Finding]:
        for place, tally in self._stages.items():
            yield tally.finding(
                "repeated_on_resume",
                place,
                saving_nano_usd=tally.nano_usd,
                evidence=(
                    f"{counted(tally.calls, 'call')} had already been paid for when the run was "
                    "interrupted. A resumed node starts again from its first line."
                ),
                fix=(
                    "Move the call into a node of its own before the one that calls interrupt(), "
                    "or make it a task, whose result is saved."
                ),
                code="draft = task(write_draft)(state).result()  # from langgraph.func",
            )
