"""Which of a rule's thresholds an account has passed."""

from __future__ import annotations

from collections.abc import Iterable


def reached_thresholds(
    at: Iterable[float], limit: int, spent: int, exhausted: bool
) -> tuple[float, ...]:
    """The percents of `at` that an account stands at or above, lowest first.

    100% means exhausted, so an exhausted account has reached every threshold up to it.
    """
    return tuple(
        percent
        for percent in sorted(at)
        if (exhausted and percent <= 100)
        # Whole hundredths of a percent keep the comparison exact for any amount.
        or (spent > 0 and spent * 10_000 >= limit * round(percent * 100))
    )


def crossed_thresholds(
    at: Iterable[float],
    limit: int,
    spent_before: int,
    spent_after: int,
    exhausted_before: bool,
    exhausted_after: bool,
) -> tuple[float, ...]:
    """The percents that one change crosses, lowest first. One alert tells of them all."""
    reached = reached_thresholds(at, limit, spent_after, exhausted_after)
    earlier = reached_thresholds(reached, limit, spent_before, exhausted_before)
    return reached[len(earlier) :]
