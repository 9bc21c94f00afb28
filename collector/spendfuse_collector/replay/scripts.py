"""A file of tests for rules, typed."""

from __future__ import annotations

import re
from datetime import datetime
from typing import Annotated, ClassVar, Self, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from spendfuse.errors import Cause
from spendfuse.rules.alerting import read_percent
from spendfuse.rules.labels import BUILT_IN_LABELS, Label
from spendfuse.rules.measures import parse_amount
from spendfuse.rules.problems import listed, quoted
from spendfuse.rules.reading import Flag, Name, Seconds, Section, keyword, read_text
from spendfuse_collector.replay.engine import Kind

MAX_CALLS = 100_000
KINDS: tuple[Kind, ...] = get_args(Kind)


def _read_start(value: object) -> datetime:
    try:
        start = datetime.fromisoformat(read_text(value))
    except ValueError:
        start = None
    if start is None or not 2000 <= start.year < 3000:
        raise ValueError(f"{quoted(value)} is not a start; write one such as 2027-01-31 23:59")
    return start


def _read_call_numbers(value: object) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,6})(?: ?(?:-|\u2013|\.\.) ?(\d{1,6}))?", read_text(value))
    if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]):
        raise ValueError("`call` is a call's number, from 1, or a range such as 3-5")
    return int(found[1]), int(found[2] or found[1])


Count = Annotated[int, BeforeValidator(lambda value: parse_amount("tokens", value))]
NanoUsd = Annotated[int, BeforeValidator(lambda value: parse_amount("usd", value))]


class Step(Section):
    """A model call, a tool's run or a visit to a node; with `times`, several in a row."""

    hints: ClassVar = {
        **dict.fromkeys(BUILT_IN_LABELS, "a label goes under `labels`"),
        **dict.fromkeys(("repeat", "count"), "did you mean `times`?"),
        "cost": "did you mean `usd`?",
        "tokens": "give `input_tokens` and `output_tokens`",
    }

    after: Seconds = 0
    times: Count = 1
    run: Name | None = None
    labels: dict[Label, Name] = Field({})
    model: Name | None = None
    usd: NanoUsd | None = None
    input_tokens: Count = 0
    output_tokens: Count = 0
    max_tokens: Count = 0
    messages: Count = 1
    seconds: Seconds = 0
    branch: Flag = False
    tool: Name | None = None
    visit: Name | None = None

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        given = self.model_fields_set - {"after", "times", "run", "labels"}
        tokens = self.input_tokens + self.output_tokens
        if self.tool or self.visit:
            if len(given) > 1:
                raise ValueError(f"{listed(sorted(given), 'and')} can't be in one step")
        elif self.usd is not None and tokens:
            raise ValueError("give `usd`, or tokens to be priced, but not both")
        elif self.usd is None and not (tokens and (self.model or "model" in self.labels)):
            raise ValueError("a call needs `usd`, or a `model` with its tokens")
        if 0 < self.max_tokens < self.output_tokens:
            raise ValueError("`output_tokens` is above the call's own `max_tokens`")
        if not self.times:
            raise ValueError("`times` is at least 1")
        return self


class Expectation(Section):
    """What one rule does to a call, or to each of a range of calls."""

    hints: ClassVar = {"rule": "name the rule after what it does, as in `refused: tenant-daily`"}

    call: Annotated[tuple[int, int], BeforeValidator(_read_call_numbers)]
    refused: Name | None = None
    cut: Name | None = None
    trimmed: Name | None = None
    downgraded: Name | None = None
    waited: Name | None = None
    alert: Name | None = None
    kill: Name | None = None
    at: Annotated[float, BeforeValidator(read_percent)] | None = None
    cause: Annotated[Cause, BeforeValidator(keyword("cause", get_args(Cause)))] | None = None

    @property
    def kind(self) -> Kind:
        return next(kind for kind in KINDS if getattr(self, kind))

    @property
    def rule(self) -> str:
        return str(getattr(self, self.kind))

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        if len(self.model_fields_set.intersection(KINDS)) != 1:
            raise ValueError(f"give one of {listed(KINDS)}, with the rule's name")
        if (self.at is None) != (self.alert is None):
            raise ValueError("`alert` and `at` go together, as in `alert: company, at: 80%`")
        if self.cause and not (self.refused or self.cut):
            raise ValueError("`cause` goes with `refused` or `cut`")
        return self


class RuleTest(Section):
    name: Name
    start: Annotated[datetime, BeforeValidator(_read_start)] | None = None
    labels: dict[Label, Name] = Field({})
    calls: tuple[Step, ...]
    expect: tuple[Expectation, ...]

    @property
    def call_count(self) -> int:
        return sum(step.times for step in self.calls)

    @field_validator("calls")
    @classmethod
    def _tries_something(cls, calls: tuple[Step, ...]) -> tuple[Step, ...]:
        if not calls:
            raise ValueError("a test needs at least one call")
        if sum((step.after + step.seconds) * step.times for step in calls) > 100 * 365 * 86_400:
            raise ValueError("a test lasts at most 100 years")
        return calls


class RuleTests(Section):
    rules: Name
    tests: tuple[RuleTest, ...]

    @field_validator("tests")
    @classmethod
    def _is_of_a_fair_size(cls, tests: tuple[RuleTest, ...]) -> tuple[RuleTest, ...]:
        if not tests:
            raise ValueError("there are no tests")
        expected = sum(e.call[1] - e.call[0] + 1 for test in tests for e in test.expect)
        if max(sum(test.call_count for test in tests), expected) > MAX_CALLS:
            raise ValueError(f"a file's tests make, and expect, at most {MAX_CALLS:,} calls")
        return tests
