"""What a limit can count, and its amounts as people type and read them.

Amounts are integers: nano-dollars for `usd`, milliseconds for `seconds`, else plain counts.
"""

import re
from decimal import Context, Decimal
from typing import Literal, get_args

Measure = Literal[
    "usd",
    "tokens",
    "input_tokens",
    "output_tokens",
    "calls",
    "seconds",
    "messages",
    "retrieved_tokens",
    "tool_repeats",
    "node_visits",
    "branches",
]
MEASURES: tuple[Measure, ...] = get_args(Measure)
BILLED_MEASURES: tuple[Measure, ...] = ("usd", "tokens", "input_tokens", "output_tokens", "calls")

NANO_PER_USD = 10**9
MAX_AMOUNT = 10**18  # leaves room for sums in a 64-bit column
MAX_DURATION_SECONDS = 100 * 365 * 86_400

# The host program may have lowered the precision of the default context.
_EXACT = Context(prec=100)
_MAX_TEXT_LENGTH = 50
_NUMBER = re.compile(
    r"(?P<digits>[1-9]\d{0,2}(?:[, '\u2019]\d{3})+(?:\.\d*)?|\d+(?:_\d+)*(?:\.\d*)?|\.\d+)"
    r"(?P<exponent>e[+-]?\d{1,2})? ?(?P<scale>k|m|b|thousand|million|billion)?"
)
_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**3}
_DOLLARS = re.compile(r"^(?:us\$|\$|usd) ?| ?(?:\$|usd|dollars?)$")
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?|\.\d+) ?([a-z]+) ?")
_UNIT_SECONDS = {
    name: Decimal(seconds)
    for seconds, names in (
        ("0.001", "ms millisecond milliseconds"),
        ("1", "s sec secs second seconds"),
        ("60", "m min mins minute minutes"),
        ("3600", "h hr hrs hour hours"),
        ("86400", "d day days"),
        ("604800", "w week weeks"),
        ("31536000", "y year years"),
    )
    for name in names.split()
}


def parse_number(value: object) -> Decimal:
    """Read `1200`, `1,200.50`, `50k` or `1.5M`. Raises ValueError."""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        number = Decimal(repr(value)) if isinstance(value, float) else Decimal(value)
        if not number.is_finite() or number < 0 or number.adjusted() > _MAX_TEXT_LENGTH:
            raise ValueError("expected a finite number that is not negative")
        return number
    text = _tidy(value)
    if found := _NUMBER.fullmatch(text):
        digits = re.sub(r"[^\d.]", "", found["digits"]) + (found["exponent"] or "")
        return _EXACT.multiply(Decimal(digits), _SCALES[found["scale"][0]] if found["scale"] else 1)
    if re.fullmatch(r"\d[\d. ]*,\d+ ?[kmb]?", text):
        with_point = re.sub(r"[. ]", "", text).replace(",", ".")
        raise ValueError(
            f"`{value}` is ambiguous: is the comma a decimal mark? If so, write {with_point}"
        )
    if text.startswith(("-", "\u2212")):
        raise ValueError(f"`{value}` is negative; the least is 0")
    raise ValueError(f"`{value}` is not a number; write one such as 25, 0.50, 50k or 1.5M")


def parse_usd(value: object) -> Decimal:
    """Read dollars, with or without `$` or `USD`. Raises ValueError."""
    if not isinstance(value, str):
        return parse_number(value)
    text = _tidy(value)
    if re.search(r"[€£¥₹]|eur|gbp", text):
        raise ValueError(f"`{value}` is not in US dollars, the one currency of price lists")
    return parse_number(_DOLLARS.sub("", text))


def parse_amount(measure: Measure, value: object) -> int:
    """Read an amount of a measure, as typed in a rules file or passed to `Budget`."""
    if measure == "usd":
        exact = _EXACT.multiply(parse_usd(value), NANO_PER_USD)
    elif measure == "seconds":
        exact = _EXACT.multiply(_parse_duration(value), 1000)
    else:
        exact = _parse_count(value)
    if 0 < exact < 1:
        raise ValueError(f"`{value}` is too small; the least is {format_amount(measure, 1)}")
    if exact > MAX_AMOUNT:
        raise ValueError(
            f"`{value}` is too large; the most is {format_amount(measure, MAX_AMOUNT)}"
        )
    return round(exact) if isinstance(value, float) else int(exact)


def parse_duration_seconds(text: object) -> float:
    """Read `90s`, `5 min`, `1h30m` or `7d`. A bare number is seconds. Raises ValueError."""
    return float(_parse_duration(text))


def public_amount(measure: Measure, amount: int) -> Decimal | int | float:
    """An amount as Python users get it: dollars, seconds or a count."""
    if measure == "usd":
        return Decimal(usd_text(amount))
    return amount / 1000 if measure == "seconds" else amount


def json_amount(measure: Measure, amount: int) -> str | int | float:
    """An amount as JSON carries it. `parse_amount` reads it back exactly."""
    if measure == "usd":
        return usd_text(amount)
    return amount / 1000 if measure == "seconds" else amount


def format_amount(measure: Measure, amount: int) -> str:
    """An amount for people: `$0.10`, `1m30s`, `4,000`. A count comes without its noun."""
    if measure == "usd":
        return _format_usd(amount)
    return format_duration(amount / 1000) if measure == "seconds" else f"{amount:,}"


def usd_text(nano_usd: int) -> str:
    """Exact dollars with at least two decimals and no exponent: `0.10`, `0.00000004`."""
    dollars, nano = divmod(abs(nano_usd), NANO_PER_USD)
    return f"{'-' if nano_usd < 0 else ''}{dollars}.{f'{nano:09d}'.rstrip('0'):0<2}"


def format_duration(seconds: float) -> str:
    """`45s`, `1m30s`, `90d`."""
    left_ms, text = round(seconds * 1000), ""
    for unit in "dhm":
        count, left_ms = divmod(left_ms, int(_UNIT_SECONDS[unit]) * 1000)
        text += f"{count}{unit}" if count else ""
    return f"{text}{left_ms / 1000:g}s" if left_ms or not text else text


def _format_usd(nano_usd: int) -> str:
    size = abs(nano_usd)
    # Cents from a dollar up; below it three significant digits, so that nothing shows as $0.00.
    size = round(size, -7 if size >= NANO_PER_USD else min(0, 3 - len(str(size))))
    dollars, fraction = usd_text(size).split(".")
    return f"{'-' if nano_usd < 0 else ''}${int(dollars):,}.{fraction}"


def _parse_count(value: object) -> Decimal:
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", value.strip()):
        raise ValueError(
            f"`{value}` is ambiguous: does the point group thousands? "
            f"If so, write {value.replace('.', '')}"
        )
    count = parse_number(value)
    if count != count.to_integral_value():
        raise ValueError(f"`{value}` is not a whole number")
    return count


def _parse_duration(value: object) -> Decimal:
    text = _tidy(value) if isinstance(value, str) else ""
    parts = _DURATION_PART.findall(text)
    if parts and not _DURATION_PART.sub("", text) and all(u in _UNIT_SECONDS for _, u in parts):
        seconds = Decimal(0)
        for count, unit in parts:
            seconds = _EXACT.fma(Decimal(count), _UNIT_SECONDS[unit], seconds)
    elif re.search("[a-z:]", text):
        raise ValueError(f"`{value}` is not a duration; write one such as 90s, 5m, 1h30m or 7d")
    else:
        seconds = parse_number(value)
    if seconds > MAX_DURATION_SECONDS:
        raise ValueError(f"`{value}` is too long; the most is 100 years")
    return seconds


def _tidy(value: object) -> str:
    if not isinstance(value, str) or len(value) > _MAX_TEXT_LENGTH:
        raise ValueError("expected a number, such as 25, 0.50 or 50k")
    return " ".join(value.lower().split())
