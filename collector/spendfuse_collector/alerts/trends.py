"""What an account's past says about its future: the forecast and the spike test. Pure.

`hourly` is always the spend of complete hours, oldest first, up to the hour that is under way.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

HOUR_SECONDS = 3600
DAY_HOURS = 24
WEEK_HOURS = 7 * DAY_HOURS
HISTORY_HOURS = 4 * WEEK_HOURS

# Below this, in a window for a forecast or in an hour for a spike, nobody wants to be warned.
LEAST_AMOUNT = {
    "usd": 500_000_000,
    "tokens": 100_000,
    "input_tokens": 100_000,
    "output_tokens": 50_000,
    "calls": 50,
}

# How far past the limit a forecast must be, at a window's start and at its end: the less of the
# window is known, the more of a forecast is noise.
_FIRST_MARGIN, _LAST_MARGIN = 1.35, 1.02
_LEAST_SHARE_SPENT = 0.1
# The pace is judged over half the time that is left, but no more or less than this.
_PACE_HOURS = range(4, 4 * DAY_HOURS + 1)
_LEAST_SPIKE_HISTORY_HOURS = 3
# An hour counts as this long at least, so that its first calls alone are never a spike.
LEAST_SPIKE_SPAN_SECONDS = 20 * 60
# Uneven traffic has bursts: a spike must also beat a whole usual hour near this time by this much.
_PEAK_MARGIN = 1.5
_PEAK_REACH_HOURS = 4


class Outlook(NamedTuple):
    projected: int  # spent by the end of the window
    seconds_until_spent: float | None  # None: the limit outlasts the window


def project(hourly: Sequence[int], hours_ahead: float) -> int:
    """The spend to expect in the coming hours, with the daily and weekly cycle."""
    return round(sum(amount for _, amount in _expected_hours(hourly, 0, hours_ahead)))


def outlook(
    hourly: Sequence[int],
    seconds_into_hour: float,
    spent: int,
    limit: int,
    seconds_elapsed: float,
    seconds_left: float,
) -> Outlook:
    """Where an account ends its window, and when it reaches the limit on the way."""
    if len(_since_first_use(hourly)) < DAY_HOURS or seconds_elapsed + seconds_left <= HOUR_SECONDS:
        # No cycle is known, or the window is too short for one: go by its own average pace.
        hours = seconds_left / HOUR_SECONDS
        coming = [(hours, spent * seconds_left / max(seconds_elapsed, 1))]
    else:
        coming = _expected_hours(
            hourly, seconds_into_hour / HOUR_SECONDS, seconds_left / HOUR_SECONDS
        )
    total, hours_passed, until_spent = float(spent), 0.0, None
    for hours, amount in coming:
        if until_spent is None and amount > 0 and total + amount >= limit:
            until_spent = (hours_passed + hours * max(limit - total, 0) / amount) * HOUR_SECONDS
        total += amount
        hours_passed += hours
    return Outlook(round(total), until_spent)


def will_run_out(expected: Outlook, spent: int, limit: int, share_elapsed: float) -> bool:
    """Whether a forecast is sure enough to warn of."""
    margin = _FIRST_MARGIN + (_LAST_MARGIN - _FIRST_MARGIN) * share_elapsed
    return limit * _LEAST_SHARE_SPENT <= spent < limit and expected.projected >= limit * margin


def spike_baseline(
    hourly: Sequence[int], recent: int, recent_seconds: float, factor: float
) -> int | None:
    """The usual spend for as long as `recent` took, if `recent` is a spike; else None."""
    past = _since_first_use(hourly)[-WEEK_HOURS - 1 :]
    # The last hour may hold the start of this same spike.
    settled = past[:-1]
    if len(settled) < _LEAST_SPIKE_HISTORY_HOURS:
        return None
    if len(settled) >= DAY_HOURS:
        usual = max(_at_this_time(past, 1), fmean(settled))
        peak = _at_this_time(past, _PEAK_REACH_HOURS)
    else:
        usual = peak = max(settled)
    share = max(recent_seconds, LEAST_SPIKE_SPAN_SECONDS) / HOUR_SECONDS
    if usual > 0 and recent >= max(usual * factor * share, peak * min(factor, _PEAK_MARGIN)):
        return max(round(usual * share), 1)
    return None


def _at_this_time(past: Sequence[int], reach_hours: int) -> int:
    """The dearest hour near this time of day, so that a rush may come early or late.

    It is that of the second dearest day: quiet weekends don't lower it, nor does one bad day
    raise it.
    """
    peaks = sorted(
        max(past[max(then - reach_hours, 0) : then + reach_hours + 1])
        for then in range(len(past) - DAY_HOURS, -1, -DAY_HOURS)
    )
    return peaks[-2] if len(peaks) > 3 else peaks[-1]


def _since_first_use(hourly: Sequence[int]) -> Sequence[int]:
    first = next((index for index, amount in enumerate(hourly) if amount), len(hourly))
    return hourly[first:]


def _expected_hours(
    hourly: Sequence[int], hours_into_first: float, hours_ahead: float
) -> list[tuple[float, float]]:
    """(length in hours, spend) of each coming hour or part of one."""
    past = _since_first_use(hourly)
    if not past:
        return []
    period = next(hours for hours in (WEEK_HOURS, DAY_HOURS, 1) if len(past) >= hours)
    cycle = _cycle(past, period)

    span = min(max(round(hours_ahead / 2), _PACE_HOURS[0]), _PACE_HOURS[-1], len(past))
    usual = sum(cycle[-back % period] for back in range(1, span + 1))
    # Two average hours on both sides keep a quiet night from swinging the ratio.
    ballast = 2 * fmean(past)
    level = (sum(past[-span:]) + ballast) / (usual + ballast)

    coming: list[tuple[float, float]] = []
    while hours_ahead > 0:
        hours = min(1 if coming else 1 - hours_into_first, hours_ahead)
        coming.append((hours, cycle[len(coming) % period] * level * hours))
        hours_ahead -= hours
    return coming


def _cycle(past: Sequence[int], period: int) -> list[float]:
    """The usual spend of each hour of the period, from the hour that is under way."""
    return [fmean(past[phase - period :: -period]) for phase in range(period)]
