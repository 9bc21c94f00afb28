"""Notes on rules that are valid, but may not do what their author expects."""

from collections.abc import Iterator

from spendfuse.rules.measures import format_duration
from spendfuse.rules.model import Rule, RuleSet
from spendfuse.rules.problems import listed

_OUTPUT_MEASURES = {"usd", "tokens", "output_tokens"}


def advise(rules: RuleSet) -> Iterator[str]:
    if not rules.rules:
        yield "There are no rules: calls are priced, and nothing is limited."
    if _holds_whole_replies(rules):
        yield (
            "No rule limits the output_tokens of every call. A call with no output limit of its "
            "own holds the cost of its model's largest reply, so under a small cap such calls go "
            "one at a time. Add: {name: reply, per: call, limit: {output_tokens: 4000}}"
        )
    stopped_measures = {
        measure
        for rule in rules.rules
        if rule.holds_money and rule.scope != "call"
        for measure in rule.limit
    }
    for rule in rules.rules:
        if rule.action == "downgrade" and not stopped_measures.intersection(rule.limit):
            yield f"{rule.name}: `downgrade` stops nothing. Pair it with a higher `block` rule."
        yield from (f"{rule.name}: {note}" for note in _advise_rule(rule))
    for label in rules.undeclared_labels():
        yield (
            f"`{label}` is not under `labels`, so it is read from the metadata key `{label}`. "
            f"If that is right, say so with `labels: {{{label}: {label}}}`."
        )
    for name, receiver in rules.receivers.items():
        if unset := receiver.unset_variables():
            yield (
                f"{listed(dict.fromkeys(unset), 'and')} {'is' if len(set(unset)) == 1 else 'are'} "
                f"not set here. Only the collector needs that, to reach the receiver {name}."
            )
    if not rules.receivers and any(rule.alert.at for rule in rules.rules):
        yield "There are no `receivers`, so alerts appear only on the dashboard."
    if any(not rule.is_local for rule in rules.rules):
        yield (
            "Shared rules need a collector: use `spendfuse run --rules FILE`, or "
            "`spendfuse serve` and SPENDFUSE_URL, rather than SPENDFUSE_RULES."
        )


def _holds_whole_replies(rules: RuleSet) -> bool:
    about_output = [rule for rule in rules.rules if _OUTPUT_MEASURES.intersection(rule.limit)]
    return any(rule.holds_money and rule.scope != "call" for rule in about_output) and not any(
        rule.scope == "call" and rule.action != "alert" and not rule.match for rule in about_output
    )


def _advise_rule(rule: Rule) -> Iterator[str]:
    alert = rule.alert
    if rule.action == "alert" and not (rule.is_local or alert.at or alert.forecast or alert.spike):
        yield "it stops nothing and has no thresholds. Add `alert: {at: [100%]}` to hear from it."
    if rule.holds_money and max(alert.at, default=0) > 100:
        yield "it stops at 100%, so only calls that Spendfuse doesn't guard can take it higher."
    if rule.offline and rule.is_local:
        yield f"`offline` changes nothing, as `per: {rule.scope}` needs no collector."
    if rule.action == "trim" and "seconds" in rule.measures:
        yield "time can't be trimmed, so a call that passes `seconds` raises BudgetExceeded."
    window_seconds = {"minute": 60, "hour": 3600}.get(rule.window or "", 86_400)
    if rule.action == "wait" and rule.max_wait_seconds < window_seconds:
        yield (
            f"a call waits at most {format_duration(rule.max_wait_seconds)}, so it is refused "
            f"unless the {rule.window} is nearly over. Raise `max_wait`, or shorten the window."
        )
    earlier: set[object] = set()
    for position, override in enumerate(rule.overrides, 1):
        conditions = [(label, frozenset(globs)) for label, globs in override.match.items()]
        broader = (conditions, [], *([condition] for condition in conditions))
        if any(frozenset(match) in earlier for match in broader):
            yield f"override {position} is never used, as an earlier one matches first."
        earlier.add(frozenset(conditions))
