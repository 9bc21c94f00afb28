"""The shared accounts that a set of rules calls for."""

from __future__ import annotations

from spendfuse.rules.model import Rule, RuleSet
from spendfuse.rules.windows import window_bounds
from spendfuse.wire.leases import FOREVER, Bounds
from spendfuse_collector.store.accounts import Series


def series_of(rule: Rule) -> list[Series]:
    return [Series.of(rule, measure) for measure in rule.measures]


def shared_rules(rules: RuleSet) -> list[Rule]:
    return [rule for rule in rules.rules if not rule.is_local]


def series_by_tag(rules: RuleSet) -> dict[str, Series]:
    return {series.tag: series for rule in shared_rules(rules) for series in series_of(rule)}


def window_at(rule: Rule, epoch_seconds: float) -> Bounds:
    return window_bounds(rule.window, rule.timezone, epoch_seconds) if rule.window else FOREVER


def forgets_idle_accounts(rule: Rule) -> bool:
    return "session" in rule.per and rule.window is None
