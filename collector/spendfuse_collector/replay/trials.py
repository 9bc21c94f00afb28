"""Runs a file of tests for rules, and compares all that happens with what each expects."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo

from pydantic import ValidationError

from spendfuse.pricing.book import PriceBook
from spendfuse.pricing.usage import Usage
from spendfuse.rules.document import parse_document, read_file
from spendfuse.rules.labels import OBSERVED_LABELS
from spendfuse.rules.loader import load_rules, without_anchor_holders
from spendfuse.rules.model import RuleSet
from spendfuse.rules.problems import Mistake, Place, unknown
from spendfuse.rules.reading import mistakes_in
from spendfuse_collector.replay.calls import PlannedCall
from spendfuse_collector.replay.engine import Effect, Replay
from spendfuse_collector.replay.scripts import RuleTest, RuleTests, Step

# A Monday and the first of a month, so that every window starts with it.
_DEFAULT_START = "2027-02-01"


class Verdict(NamedTuple):
    """Each difference is a call's number, and what a rule was expected to do to it, or did."""

    name: str
    line: int
    missing: list[tuple[int, Effect]]
    unexpected: list[tuple[int, Effect]]

    @property
    def passed(self) -> bool:
        return not (self.missing or self.unexpected)


def run_tests(path: Path) -> list[Verdict]:
    """Raises RulesError for mistakes in the file, or in the rules that it names."""
    document = parse_document(read_file(path), str(path))
    mistakes = []
    try:
        tests = RuleTests.model_validate(without_anchor_holders(document.root).plain())
    except ValidationError as error:
        mistakes = mistakes_in(error)
    if any(place == ("rules",) for place, _ in mistakes) and not document.root.child("tests"):
        mistakes = [Mistake((), "a test file has `rules: PATH` and `tests`; is this a rules file?")]
    document.reject(mistakes)
    rules = load_rules(path.parent / tests.rules)
    document.reject(_broken_references(tests, rules))
    return [
        Verdict(test.name, document.line_of(("tests", position)), *_compare(test, rules))
        for position, test in enumerate(tests.tests)
    ]


def _broken_references(tests: RuleTests, rules: RuleSet) -> Iterator[Mistake]:
    labels = (*rules.label_keys(), *OBSERVED_LABELS)
    names = {*(rule.name for rule in rules.rules), *(["require"] if rules.require else [])}
    for position, test in enumerate(tests.tests):
        here: Place = ("tests", position)
        labelled = [(here, test.labels)]
        labelled += [((*here, "calls", n), step.labels) for n, step in enumerate(test.calls)]
        for place, given in labelled:
            for label in given.keys() - labels:
                yield Mistake((*place, "labels", label), unknown("label", label, labels))
        for n, expected in enumerate(test.expect):
            if expected.rule not in names:
                yield Mistake((*here, "expect", n), unknown("rule", expected.rule, sorted(names)))
            if expected.call[1] > test.call_count:
                yield Mistake((*here, "expect", n), f"the last call is number {test.call_count}")


def _compare(
    test: RuleTest, rules: RuleSet
) -> tuple[list[tuple[int, Effect]], list[tuple[int, Effect]]]:
    expected = defaultdict(list)
    for item in test.expect:
        for number in range(item.call[0], item.call[1] + 1):
            expected[number].append(Effect(item.kind, item.rule, (), item.cause, item.at))
    missing, unexpected = [], []
    for number, effects in enumerate(_play(test, rules), 1):
        for wanted in expected[number]:
            if found := next((effect for effect in effects if _satisfies(effect, wanted)), None):
                effects.remove(found)
            else:
                missing.append((number, wanted))
        unexpected += [(number, effect) for effect in effects]
    return missing, unexpected


def _satisfies(effect: Effect, wanted: Effect) -> bool:
    same = (effect.kind, effect.rule, effect.percent) == (wanted.kind, wanted.rule, wanted.percent)
    return same and wanted.cause in (None, effect.cause)


def _play(test: RuleTest, rules: RuleSet) -> Iterator[list[Effect]]:
    replay = Replay(rules)
    start = test.start or datetime.fromisoformat(_DEFAULT_START)
    now = (start if start.tzinfo else start.replace(tzinfo=ZoneInfo(rules.timezone))).timestamp()
    steps = itertools.chain.from_iterable(itertools.repeat(s, s.times) for s in test.calls)
    for number, step in enumerate(steps):
        now += step.after
        labels = test.labels | step.labels
        run_id = f"named {step.run}" if step.run else str(number)
        if step.tool:
            yield replay.count(now, labels, run_id, "tool_repeats", step.tool)
        elif step.visit:
            labels = {"stage": step.visit, "node": step.visit} | labels
            yield replay.count(now, labels, run_id, "node_visits", step.visit)
        else:
            yield replay.call(_planned(step, now, labels, run_id, replay.book)).effects
        now = replay.clock.now + step.seconds  # the call may have waited


def _planned(
    step: Step, at: float, labels: dict[str, str], run_id: str, book: PriceBook
) -> PlannedCall:
    if model := step.model or labels.get("model"):
        labels = {"provider": book.provider_for("", None, model)} | labels | {"model": model}
    call = PlannedCall(
        at,
        labels,
        run_id,
        Usage(step.input_tokens, step.output_tokens),
        input_bound=step.input_tokens,
        cost_nano_usd=step.usd,
        operation="chat" if step.output_tokens or step.usd is not None else "embeddings",
        output_limit=step.max_tokens,
        seconds=step.seconds,
        messages=step.messages,
        branch=step.branch,
    )
    if step.usd is None:
        call.cost_nano_usd = call.price(book)
    return call
