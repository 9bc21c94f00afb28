"""The shared accounts that a set of rules calls for."""

from __future__ import annotations

from collections.abc import Mapping

from spendfuse.rules.model import Rule, RuleSet
from spendfuse.rules.windows import window_bounds
from spendfuse.wire.leases import FOREVER, Bounds
from spendfuse_collector.store.accounts import Series

SESSION_IDLE_SECONDS = 30 * 86_400


def series_of(rule: Rule) -> list[Series]:
    return [Series.of(rule, measure) for measure in rule.measures]


def shared_rules(rules: RuleSet) -> list[Rule]:
    return [rule for rule in rules.rules if not rule.is_local]


def series_by_tag(rules: RuleSet) -> dict[str, Series]:
    return {series.tag: series for rule in shared_rules(rules) for series in series_of(rule)}


def counts(rule: Rule, labels: Mapping[str, str]) -> bool:
    """Whether a call with these labels is charged to one of the rule's shared accounts."""
    return rule.applies(labels) and not rule.falls_back_to_run(labels)


def window_at(rule: Rule, epoch_seconds: float) -> Bounds:
    return window_bounds(rule.window, rule.timezone, epoch_seconds) if rule.window else FOREVER


def forgets_idle_accounts(rule: Rule) -> bool:
    return "session" in rule.per and rule.window is None
