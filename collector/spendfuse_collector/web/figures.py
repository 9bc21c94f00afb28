"""Numbers, times and ids, worded for a glance."""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, date, datetime

from markupsafe import Markup

from spendfuse.rules.measures import NANO_PER_USD, Measure, format_amount
from spendfuse_collector.reports.spend import Totals
from spendfuse_collector.store.entries import NANOSECONDS
from spendfuse_collector.words import counted

_SCALES = ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K"))


def add_up(rows: Iterable[Sequence[int]]) -> Totals:
    return Totals._make(map(sum, zip(Totals(), *rows, strict=True)))


def usd(nano_usd: int) -> str:
    return format_amount("usd", nano_usd)


def round_usd(nano_usd: int) -> str:
    """Without cents from $100 up, where they would claim a precision that a forecast lacks."""
    return f"${nano_usd / NANO_PER_USD:,.0f}" if nano_usd >= 100 * NANO_PER_USD else usd(nano_usd)


def aligned_usd(nano_usd: int) -> str:
    """Four decimals, so that a column of calls lines up; more where that would hide the cost."""
    return usd(nano_usd) if 0 < nano_usd < 100_000 else f"${nano_usd / NANO_PER_USD:,.4f}"


def cost(nano_usd: int, unpriced_calls: int) -> str:
    """A cost that isn't known never shows as $0.00, nor a part as the whole."""
    if unpriced_calls:
        return f"{usd(nano_usd)}+" if nano_usd else "Unpriced"
    return usd(nano_usd)


def count(number: int) -> str:
    return f"{number:,}"


def compact(number: int) -> str:
    """`9,999`, `12.4K`, `310M`."""
    if number < 10_000:
        return count(number)
    rounded = float(f"{number:.3g}")
    size, letter = next(scale for scale in _SCALES if rounded >= scale[0])
    return f"{rounded / size:g}{letter}"


def amount(number: int, measure: Measure) -> str:
    return format_amount(measure, number)


def percent(part: float, whole: float) -> str:
    """Never 0% for something, nor 100% for less than all."""
    if whole <= 0:
        return "100%" if part > 0 else "0%"
    share = 100 * part / whole
    if 0 < share < 1:
        return "<1%"
    return f"{min(share, 99) if share < 100 else share:,.0f}%"


def width(part: float, whole: float) -> str:
    """A bar's length, as an SVG attribute."""
    return f"{min(max(100 * part / whole, 0), 100) if whole > 0 else 0:.2f}%"


def duration(seconds: float) -> str:
    """The two largest units: `340 ms`, `4.2 s`, `5 min`, `3 h 20 min`, `12 d 4 h`."""
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 59.5:
        return f"{seconds:.2g} s"
    if seconds < 600:
        minutes, rest = divmod(round(seconds), 60)
        return f"{minutes} min {rest} s" if rest else f"{minutes} min"
    hours, minutes = divmod(round(seconds / 60), 60)
    days, hours = divmod(hours, 24)
    units = ((days, "d"), (hours, "h")) if days else ((hours, "h"), (minutes, "min"))
    return " ".join(f"{number} {unit}" for number, unit in units if number)


def from_ns(epoch_ns: float) -> datetime:
    return datetime.fromtimestamp(epoch_ns // NANOSECONDS, UTC)


def day(at: date) -> str:
    return f"{at:%b} {at.day}"


def moment(at: datetime, now: datetime) -> str:
    """`Jan 2, 14:05` in the zone of `now`, with the year if that is not plain."""
    at = at.astimezone(now.tzinfo)
    return f"{day(at)}, {'' if abs((now - at).days) < 180 else f'{at.year} '}{at:%H:%M}"


def relative(at: datetime, now: datetime) -> str:
    """`in 3 h 20 min`, `5 min ago`, or the moment itself if that was over a day ago."""
    ahead_seconds = at.timestamp() - now.timestamp()
    if ahead_seconds >= 1:
        return f"in {duration(round(ahead_seconds))}"
    if ahead_seconds > -60:
        return "just now"
    minutes_ago = -ahead_seconds // 60
    return f"{duration(minutes_ago * 60)} ago" if minutes_ago < 24 * 60 else moment(at, now)


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def short_id(run_id: str) -> str:
    """The end of a long id: LangChain's begin with the time, which runs have in common."""
    return run_id if len(run_id) <= 16 else run_id[-8:]


def with_code(text: str) -> Markup:
    """Sets what stands in backticks as code. All of it is escaped."""
    pieces = re.split(r"`([^`]+)`", text)
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(p) if place % 2 else p for place, p in enumerate(pieces))


FILTERS: dict[str, Callable[..., object]] = {
    "usd": usd,
    "round_usd": round_usd,
    "aligned_usd": aligned_usd,
    "cost": cost,
    "short_id": short_id,
    "with_code": with_code,
    "number": count,
    "compact": compact,
    "amount": amount,
    "counted": counted,
    "percent": percent,
    "width": width,
    "duration": duration,
    "from_ns": from_ns,
    "moment": moment,
    "relative": relative,
    "sentence": sentence,
}
