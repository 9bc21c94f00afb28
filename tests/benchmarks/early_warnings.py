"""Hits and false alarms of the forecast and spike warnings, on a month of simulated traffic.

Run: python -m tests.benchmarks.early_warnings [accounts of each kind]
"""

import math
import random
import sys
from statistics import median

from spendfuse_collector.alerts import trends

DOLLAR = 10**9
STEPS_AN_HOUR = 6
STEP_SECONDS = 3600 // STEPS_AN_HOUR
STEPS_A_DAY = 24 * STEPS_AN_HOUR
PAST_DAYS = 14
MONTH_DAYS = 30
MONTH_START = PAST_DAYS * STEPS_A_DAY
STEPS = (PAST_DAYS + MONTH_DAYS) * STEPS_A_DAY


def daily_cycle(hour):
    return 1 + 0.85 * math.sin((hour % 24 - 9) / 24 * math.tau)


def office_hours(hour):
    return 3.5 if 9 <= hour % 24 < 18 and hour // 24 % 7 < 5 else 0.1


def nightly_job(hour):
    return 12 if 2 <= hour % 24 < 3 else 0.5


# name: (shape of the week, calls an hour, dollars a call)
TRAFFIC = {
    "steady": (lambda hour: 1, 600, 0.01),
    "daily cycle": (daily_cycle, 600, 0.01),
    "office hours": (office_hours, 600, 0.01),
    "nightly job": (nightly_job, 600, 0.01),
    "sparse": (daily_cycle, 4, 0.05),
    "a few cents": (daily_cycle, 1, 0.0005),
}


def simulate(kind, seed):
    """Nano-dollars for each step: Poisson calls of log-normal cost, on days that differ by 15%."""
    shape, calls_an_hour, dollars = TRAFFIC[kind]
    chance = random.Random(f"{kind} {seed}")
    moods = [chance.lognormvariate(0, 0.15) for _ in range(STEPS // STEPS_A_DAY)]
    steps = []
    for step in range(STEPS):
        calls = calls_an_hour / STEPS_AN_HOUR * shape(step / STEPS_AN_HOUR)
        steps.append(round(_cost(chance, calls * moods[step // STEPS_A_DAY]) * dollars * DOLLAR))
    return steps


def _cost(chance, calls):
    """In mean calls; one call's cost is log-normal with sigma 1."""
    if calls > 30:
        return max(chance.gauss(calls, math.sqrt(calls * math.e)), 0)
    total, clock = 0, chance.expovariate(calls)
    while clock < 1:
        total += chance.lognormvariate(-0.5, 1)
        clock += chance.expovariate(calls)
    return total


def scaled(steps, start, end, factor):
    return [cost * factor if start <= step < end else cost for step, cost in enumerate(steps)]


def by_hour(steps):
    return [sum(steps[step : step + STEPS_AN_HOUR]) for step in range(0, STEPS, STEPS_AN_HOUR)]


def first_spike(steps, hourly, start, end):
    for step in range(start, end):
        hour, into = divmod(step, STEPS_AN_HOUR)
        recent = sum(steps[step - into : step + 1])
        if recent >= trends.LEAST_AMOUNT["usd"] and trends.spike_baseline(
            hourly[:hour], recent, (into + 1) * STEP_SECONDS, 5
        ):
            return step
    return None


def first_forecast(steps, hourly, start, end, limit):
    for step in range(start + STEPS_AN_HOUR, end, STEPS_AN_HOUR):
        spent, hour = sum(steps[start:step]), step // STEPS_AN_HOUR
        if spent < trends.LEAST_AMOUNT["usd"]:
            continue
        past = hourly[max(hour - trends.HISTORY_HOURS, 0) : hour]
        elapsed, left = (step - start) * STEP_SECONDS, (end - step) * STEP_SECONDS
        expected = trends.outlook(past, 0, spent, limit, elapsed, left)
        if trends.will_run_out(expected, spent, limit, elapsed / (elapsed + left)):
            return step
    return None


def month_days():
    return range(MONTH_START, STEPS, STEPS_A_DAY)


def spike_figures(kind, accounts):
    """Days with a false alarm, and the minutes to each hit (None: missed)."""
    false_alarms, minutes = 0, []
    for seed in range(accounts):
        steps = simulate(kind, seed)
        hourly = by_hour(steps)
        for day in month_days():
            false_alarms += first_spike(steps, hourly, day, day + STEPS_A_DAY) is not None
        chance = random.Random(seed)
        for start in chance.sample(range(MONTH_START, STEPS - STEPS_A_DAY), 5):
            end = start + 2 * STEPS_AN_HOUR
            extra = round(9 * max(sum(steps) / STEPS, sum(steps[start:end]) / (end - start)))
            runaway = [cost + extra * (start <= step < end) for step, cost in enumerate(steps)]
            found = first_spike(runaway, by_hour(runaway), start, end)
            minutes.append(None if found is None else (found + 1 - start) * STEP_SECONDS / 60)
    return false_alarms, minutes


def forecast_figures(kind, accounts, window):
    """Ordinary windows that stayed in budget, the false alarms in those, and each hit's notice."""
    quiet = false_alarms = 0
    hours = []
    for seed in range(accounts):
        steps = simulate(kind, seed)
        hourly = by_hour(steps)
        length = STEPS_A_DAY if window == "day" else STEPS - MONTH_START
        starts = range(MONTH_START, STEPS, length)
        totals = sorted(sum(steps[start : start + length]) for start in starts)
        limit = round(totals[len(totals) * 3 // 4] / 0.8)
        for start in starts:
            if sum(steps[start : start + length]) < limit:
                quiet += 1
                found = first_forecast(steps, hourly, start, start + length, limit)
                false_alarms += found is not None
        for start in starts[::6]:
            end = start + length
            grown = scaled(steps, start + length // 4, end, 3)
            ran_out = next((s for s in range(start, end) if sum(grown[start:s]) >= limit), None)
            if ran_out is not None:
                found = first_forecast(grown, by_hour(grown), start, end, limit)
                in_time = found is not None and found < ran_out
                hours.append((ran_out - found) / STEPS_AN_HOUR if in_time else None)
    return quiet, false_alarms, hours


def _hits(figures, unit):
    hits = [figure for figure in figures if figure is not None]
    return f"{len(hits)} of {len(figures)} | " + (f"{median(hits):.0f} {unit}" if hits else "-")


def main(accounts=20):
    print("| Traffic | Days with a false spike | Runaways caught | Median time to warn |")
    print("|---|---|---|---|")
    for kind in TRAFFIC:
        false_alarms, minutes = spike_figures(kind, accounts)
        print(f"| {kind} | {false_alarms} of {accounts * MONTH_DAYS} | {_hits(minutes, 'min')} |")
    print("\n| Traffic | Window | False forecasts | Overruns foreseen | Median notice |")
    print("|---|---|---|---|---|")
    for window in ("month", "day"):
        for kind in TRAFFIC:
            quiet, false_alarms, hours = forecast_figures(kind, accounts, window)
            print(f"| {kind} | {window} | {false_alarms} of {quiet} | {_hits(hours, 'h')} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
