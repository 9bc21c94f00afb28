import pytest

from spendfuse.rules.matching import literal, matches


@pytest.mark.parametrize(
    ("globs", "value", "matched"),
    [
        (("acme",), "acme", True),
        (("acme",), "Acme", False),
        (("acme",), "acme2", False),
        (("x", "gpt-4*"), "gpt-4o", True),
        (("gpt-4.?",), "gpt-4x1", False),
        (("*",), "two\nlines/and a slash", True),
        (("sonnet[1m]",), "sonnet[1m]", True),
        (("*",), None, False),
        (("",), None, True),
        (("",), "acme", False),
        (("*a" * 40 + "*b",), "a" * 200, False),
    ],
)
def test_a_label_matches_a_value_or_a_glob(globs, value, matched):
    assert matches({"tenant": globs}, {} if value is None else {"tenant": value}) is matched


def test_every_label_must_match():
    match = {"tenant": ("acme",), "model": ("gpt-*",)}
    assert matches(match, {"tenant": "acme", "model": "gpt-4o", "user": "u"})
    assert not matches(match, {"tenant": "acme", "model": "o3"})
    assert matches({}, {})


@pytest.mark.parametrize("value", ["*", "a?", "[ab]", "a*"])
def test_a_literal_matches_only_itself(value):
    match = {"tenant": (literal(value),)}
    assert matches(match, {"tenant": value})
    assert not any(matches(match, {"tenant": other}) for other in ("a", "ab", "b"))
