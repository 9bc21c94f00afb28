"""Reports against a plain sum over the same calls."""

import random
import time
from collections import defaultdict
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import func, select

from spendfuse.rules.loader import parse_rules
from spendfuse.rules.model import RuleSet
from spendfuse_collector.budgets.listing import list_budgets
from spendfuse_collector.ingest.recording import record
from spendfuse_collector.ingest.retention import prune
from spendfuse_collector.reports.spend import Totals, label_names, spend, total
from spendfuse_collector.service import Collector
from spendfuse_collector.store.entries import Entry, iter_entries
from spendfuse_collector.store.tables.ledger import calls, runs

DAY = 86_400
# Nine days around the end of a month, and of daylight saving in Europe.
FIRST = datetime(2025, 10, 25, tzinfo=UTC).timestamp()
LAST = FIRST + 9 * DAY
LABELS = ("tenant", "user", "session", "model", "stage", "plan", "team")


def made_up_calls(draw, count, first=FIRST, last=LAST):
    for _ in range(count):
        labels = {name: draw.choice("abc") for name in LABELS if draw.random() < 0.8}
        at = draw.uniform(first, last)
        at = at if draw.random() < 0.8 else at // 900 * 900  # some on the very edge
        yield Entry(
            round(at * 1e6) * 1000,
            draw.randbytes(16),
            draw.randbytes(8),
            f"run-{draw.random()}",
            labels,
            outcome=draw.choice(["ok", "ok", "refused"]),
            requests=draw.randint(1, 3),
            input_tokens=draw.randrange(5000),
            output_tokens=draw.randrange(500),
            cost_nano_usd=draw.randrange(10**9),
            cost_source=draw.choice(["list", "estimated", "unpriced"]),
        )


def period_of(at, period, zone):
    local = datetime.fromtimestamp(at, ZoneInfo(zone))
    formats = {"hour": "%F %H %z", "day": "%F", "week": "%G %V", "month": "%Y %m"}
    return period and local.strftime(formats[period])


def plain_sums(entries, zone, by, period, since, until, where):
    groups = defaultdict(list)
    for entry in entries:
        at = entry.ended_ns / 1e9
        if since <= at < until and all(entry.labels.get(n, "") in v for n, v in where.items()):
            key = (period_of(at, period, zone), *(entry.labels.get(name, "") for name in by))
            groups[key].append(entry.figures)
    return {key: Totals(*map(sum, zip(*figures, strict=True))) for key, figures in groups.items()}


async def check_reports(db, entries, zone, draw, *, step_seconds, rounds=30):
    rules = RuleSet(timezone=zone)
    for _ in range(rounds):
        by = draw.sample(LABELS, draw.choice([0, 1, 1, 2, 3]))
        period = draw.choice([None, None, "hour", "day", "day", "week", "month"])
        names = draw.sample(LABELS, draw.choice([0, 0, 1, 2]))
        where = {name: draw.sample(["a", "b", ""], draw.randint(1, 2)) for name in names}
        since = draw.uniform(FIRST - DAY, LAST)
        until = since + draw.choice([0.005, 0.3, 0.9, 3, 20]) * DAY
        since, until = (at // step_seconds * step_seconds for at in (since, until))

        grouping = [*by, period] if period else by
        rows = await db.read(spend, rules, grouping, since, until, where=where)

        found = {
            (period_of(row.start or 0, period, zone), *row.labels.values()): row.totals
            for row in rows
            if row.totals.calls
        }
        assert len(found) == len(rows) or not grouping
        assert found == plain_sums(entries, zone, by, period, since, until, where)
        order = [(row.start, -row.totals.nano_usd) for row in rows]
        assert order == sorted(order)


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Asia/Kathmandu"])
async def test_any_report_is_exact_also_after_a_change_of_zone(db, zone):
    draw = random.Random(zone)
    earlier = list(made_up_calls(draw, 300, last=FIRST + 4 * DAY))
    later = list(made_up_calls(draw, 400))

    await db.write(record, RuleSet(timezone=zone), earlier)
    await check_reports(db, earlier, zone, draw, step_seconds=0.5)

    await db.write(record, RuleSet(timezone="America/St_Johns"), later)
    await check_reports(db, earlier + later, "America/St_Johns", draw, step_seconds=0.5)


async def test_retention_changes_no_total_and_no_account(db):
    rules = parse_rules(
        "{timezone: Asia/Kolkata, retention: 3d, rules: [{name: all, limit: {usd: 9999}}]}", "rules"
    )
    draw = random.Random(1)
    entries = list(made_up_calls(draw, 1500))
    today = list(made_up_calls(draw, 10, time.time() - DAY, time.time()))
    await db.write(record, rules, entries + today)
    before = await db.read(total, rules), await db.read(list_budgets, rules)
    collector = Collector(db, None, rules=rules)

    # History that has only just been loaded is left for a day.
    assert await prune(collector, time.time()) == 0
    assert await prune(collector, time.time() + 1.5 * DAY) == 2 * len(entries)

    for table in (calls, runs):
        count = select(func.count()).select_from(table)
        assert await db.read(lambda conn, count=count: conn.scalar(count)) == len(today)
    assert (await db.read(total, rules), await db.read(list_budgets, rules)) == before
    await check_reports(db, entries, "Asia/Kolkata", draw, step_seconds=900, rounds=50)

    again = await db.write(record, rules, entries[:5] + today)
    assert (again.new, len(again.too_old)) == ([], 5)


async def test_a_rules_globs_a_limit_and_names(db):
    entries, rules = list(made_up_calls(random.Random(2), 200)), RuleSet()
    await db.write(record, rules, entries)
    sums = plain_sums(
        entries, "UTC", ["tenant"], None, 0, LAST, {"plan": ["a", "b"], "user": ["c"]}
    )

    match = {"plan": ("[ab]",), "user": ("c",)}
    top = await db.read(spend, rules, ["tenant"], match=match, limit=2)

    assert [row.totals for row in top] == sorted(sums.values(), key=lambda t: -t.nano_usd)[:2]
    assert (await db.read(label_names, rules))[-2:] == ["plan", "team"]
    with pytest.raises(ValueError, match="did you mean `tenant`"):
        await db.read(spend, rules, ["tenat"])


async def test_entries_come_back_as_they_went_in(db):
    entries = sorted(made_up_calls(random.Random(3), 1100), key=lambda entry: entry.key)
    texts = ("response_model", "response_id", "error_type", "rule", "action", "cause", "shape")
    counts = ("cache_read_tokens", "cache_write_tokens", "reasoning_tokens", "output_limit")
    for number, name in enumerate((*texts, *counts, "started_ns"), 1):
        setattr(entries[0], name, name if name in texts else number)
    entries[1].from_sdk, entries[1].parent_span_id = True, b"12345678"

    await db.write(record, RuleSet(), entries)

    assert await db.read(lambda conn: list(iter_entries(conn))) == entries
