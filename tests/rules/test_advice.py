import pytest

from spendfuse.rules.advice import advise
from spendfuse.rules.loader import parse_rules

CAP = "{name: a, per: run, limit: {usd: 1}}"
DOWNGRADE = "{name: d, per: run, limit: {usd: 0.5}, action: downgrade, to: {x: y}}"
OVERRIDES = (
    "{{name: a, limit: {{usd: 1}}, overrides: [{{match: {}, {limit}}}, {{match: {}, {limit}}}]}}"
)
BROAD, NARROW = "{tenant: a}", "{tenant: a, user: b}"


@pytest.mark.parametrize(
    ("note", "with_it", "without_it"),
    [
        ("output_tokens", CAP, CAP + ", {name: b, per: call, limit: {output_tokens: 9}}"),
        ("Pair it", DOWNGRADE, f"{DOWNGRADE}, {CAP}"),
        ("no thresholds", "{name: a, per: user, action: alert, limit: {usd: 1}}", CAP),
        (
            "nearly over",
            "{name: a, window: day, action: wait, limit: {calls: 1}}",
            "{name: a, window: minute, action: wait, limit: {calls: 1}}",
        ),
        (
            "override 2 is never used",
            OVERRIDES.format(BROAD, NARROW, limit="limit: {usd: 2}"),
            OVERRIDES.format(NARROW, BROAD, limit="limit: {usd: 2}"),
        ),
        ("not under `labels`", "{name: a, per: team, limit: {usd: 1}}", CAP),
        (
            "stops at 100%",
            "{name: a, limit: {usd: 1}, alert: {at: 120%}}",
            "{name: a, limit: {usd: 1}, alert: {at: 120%}, action: alert}",
        ),
        ("changes nothing", "{name: a, per: run, limit: {usd: 1}, offline: allow}", CAP),
        ("can't be trimmed", "{name: a, per: call, limit: {seconds: 1}, action: trim}", CAP),
        ("need a collector", "{name: a, limit: {usd: 1}}", CAP),
        ("nothing is limited", "", CAP),
    ],
)
def test_a_note_is_given_only_where_it_applies(note, with_it, without_it):
    assert note in " ".join(advise(parse_rules(f"rules: [{with_it}]")))
    assert note not in " ".join(advise(parse_rules(f"rules: [{without_it}]")))
