from decimal import Decimal, localcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spendfuse.rules.measures import (
    MAX_AMOUNT,
    format_amount,
    json_amount,
    parse_amount,
    parse_duration_seconds,
    public_amount,
)


@pytest.mark.parametrize(
    ("measure", "typed", "amount"),
    [
        ("usd", "$1,200.50", 1_200_500_000_000),
        ("usd", "5 USD", 5_000_000_000),
        ("usd", ".5", 500_000_000),
        ("usd", "$1.5K", 1_500_000_000_000),
        ("usd", "1e-9", 1),
        ("usd", 0.1 + 0.2, 300_000_000),
        ("usd", Decimal("0.05"), 50_000_000),
        ("usd", 0, 0),
        ("tokens", "1.5M", 1_500_000),
        ("tokens", "50k", 50_000),
        ("tokens", "1_000", 1000),
        ("tokens", "20\u202f000", 20_000),
        ("tokens", "2 million", 2_000_000),
        ("tokens", "4000.0", 4000),
        ("calls", "010", 10),
        ("seconds", "90s", 90_000),
        ("seconds", "1h 30M", 5_400_000),
        ("seconds", 0.25, 250),
    ],
)
def test_amounts_are_read_as_typed(measure, typed, amount):
    assert parse_amount(measure, typed) == amount


@pytest.mark.parametrize(
    ("measure", "typed", "cause"),
    [
        ("usd", "0,50", "ambiguous.*0.50"),
        ("usd", "0,500", "ambiguous"),
        ("usd", "1.200,50", "ambiguous.*1200.50"),
        ("tokens", "20.000", "ambiguous.*20000"),
        ("usd", "€5", "US dollars"),
        ("usd", "-1", "negative"),
        ("usd", -1, "negative"),
        ("usd", float("nan"), "finite"),
        ("usd", float("inf"), "finite"),
        ("usd", Decimal("1e999999999"), "finite"),
        ("usd", True, "number"),
        ("usd", "1e-12", "too small"),
        ("usd", "1e99", "too large"),
        ("usd", "9" * 10_000, "number"),
        ("tokens", "$5", "not a number"),
        ("calls", "2.5", "whole"),
        ("seconds", "1:30", "not a duration"),
        ("seconds", "3 fortnights", "not a duration"),
    ],
)
def test_a_bad_amount_names_its_cause(measure, typed, cause):
    with pytest.raises(ValueError, match=cause):
        parse_amount(measure, typed)


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["usd", "tokens", "seconds"]), st.integers(0, MAX_AMOUNT))
def test_json_and_public_amounts_are_read_back_exactly(measure, amount):
    amount %= 10**12 if measure == "seconds" else MAX_AMOUNT + 1
    assert parse_amount(measure, json_amount(measure, amount)) == amount
    assert parse_amount(measure, public_amount(measure, amount)) == amount


def test_the_hosts_decimal_precision_changes_nothing():
    with localcontext(prec=2):
        assert parse_amount("usd", "1234.56") == 1_234_560_000_000
        assert public_amount("usd", 1_234_560_000_000) == Decimal("1234.56")
        assert parse_duration_seconds("1h1s") == 3601


@pytest.mark.parametrize(
    ("measure", "amount", "text"),
    [
        ("usd", 0, "$0.00"),
        ("usd", 40, "$0.00000004"),
        ("usd", 15_000_000, "$0.015"),
        ("usd", 999_999_999, "$1.00"),
        ("usd", 1_234_567_000_000, "$1,234.57"),
        ("seconds", 90_500, "1m30.5s"),
        ("tokens", 4000, "4,000"),
    ],
)
def test_amounts_are_shown_briefly_and_never_as_a_false_zero(measure, amount, text):
    assert format_amount(measure, amount) == text
