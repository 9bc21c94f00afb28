import asyncio
import itertools
import random
import secrets
import time

from spendfuse.rules.loader import parse_rules
from spendfuse_collector.budgets.listing import list_budgets
from spendfuse_collector.ingest.recording import record
from spendfuse_collector.reports.spend import total
from spendfuse_collector.store.entries import stop_counting
from tests.support.ledger import agreed_totals, entries_of
from tests.support.spans import foreign_span, our_span, span

RULES = parse_rules("rules: [{name: all, limit: {calls: 100000}}]", "rules")


def same_response(tenant, key):
    return [foreign_span(response_id=key, tenant=tenant), foreign_span(response_id=key)]


def parent_and_child(tenant, key):
    parent = foreign_span(tenant=tenant)
    return [parent, foreign_span(parent=parent, response_id=key, model="gpt-4o-2024-08-06")]


def ours_and_the_sdks(tenant, key):
    ours = our_span(tenant=tenant, response_id=key)
    return [ours, foreign_span(parent=ours, tenant="other", user="u", session="s")]


def three_deep(tenant, key):
    top = our_span(tenant=tenant)
    middle = foreign_span(parent=top)
    return [top, middle, foreign_span(parent=middle, response_id=key)]


def across_an_edge_of_the_index(tenant, key):
    edge = time.time() // 7200 * 7200
    parent = foreign_span(tenant=tenant, at=edge + 100)
    return [parent, foreign_span(parent=parent, at=edge - 100)]


def ids_that_differ(tenant, key):
    parent = foreign_span(tenant=tenant, response_id=key)
    return [parent, foreign_span(parent=parent, tenant=tenant, response_id=key + "x")]


def tokens_that_differ(tenant, key):
    return [foreign_span(tenant=tenant, response_id=key, output_tokens=n) for n in (1, 2)]


def models_that_differ(tenant, key):
    return [
        foreign_span(tenant=tenant, response_id=key, model=m) for m in ("gpt-4o", "gpt-4o-mini")
    ]


def siblings(tenant, key):
    parent = span({})
    return [foreign_span(parent=parent, tenant=tenant) for _ in range(2)]


def two_requests_under_one_parent(tenant, key):
    parent = foreign_span(tenant=tenant)
    return [
        parent,
        *(foreign_span(parent=parent, tenant=tenant, response_id=key + n) for n in "12"),
    ]


def ours_from_a_server_that_repeats_its_ids(tenant, key):
    return [
        *(our_span(tenant=tenant, response_id=key) for _ in range(2)),
        foreign_span(response_id=key),
    ]


CALLS = {
    same_response: 1,
    parent_and_child: 1,
    ours_and_the_sdks: 1,
    three_deep: 1,
    across_an_edge_of_the_index: 1,
    ids_that_differ: 2,
    tokens_that_differ: 2,
    models_that_differ: 2,
    siblings: 2,
    two_requests_under_one_parent: 2,
    ours_from_a_server_that_repeats_its_ids: 2,
}


async def test_a_call_counts_once_under_its_best_labels_in_any_order(db):
    expected = 0
    for case, calls in CALLS.items():
        size = len(case("", ""))
        for order in [None, *itertools.permutations(range(size))]:
            tenant = secrets.token_hex(4)
            entries = entries_of(*case(tenant, tenant))
            batches = [[entries[index]] for index in order] if order else [entries]
            for batch in [*batches, entries]:
                await db.write(record, RULES, batch)

            expected += calls
            of_tenant = await db.read(total, RULES, where={"tenant": tenant})
            assert of_tenant.calls == calls, (case.__name__, order)
            assert (await db.read(total, RULES)).calls == expected, (case.__name__, order)

    assert (await db.read(agreed_totals))["calls"] == expected
    assert [budget.spent for budget in await db.read(list_budgets, RULES)] == [expected]


def timed(start, end, scope, **span):
    made = foreign_span(at=end, **span)
    made.start_time_unix_nano = round(start * 1e9)
    return entries_of(made, scope=scope)[0]


async def test_an_sdks_span_inside_a_frameworks_is_the_same_call(db):
    framework, sdk = "openinference.instrumentation.langchain", "com.anthropic.sdk.python"
    draw, now, entries = random.Random(0), time.time(), []
    for call in range(30):  # alike, and overlapping
        start = now + draw.random()
        end = start + draw.uniform(0.1, 3)
        entries.append(timed(start, end, framework, tenant="acme"))
        entries.append(timed(start + 0.001, end - 0.001, sdk, response_id=str(call)))
    # A direct use of the SDK, outside any framework's span.
    entries.append(timed(now - 5, now + 1, sdk, response_id="direct"))

    entries.sort(key=lambda entry: entry.key)
    for start in range(0, len(entries), 7):
        await db.write(record, RULES, entries[start : start + 7])

    assert (await db.read(total, RULES, where={"tenant": "acme"})).calls == 30
    assert (await db.read(agreed_totals))["calls"] == 31


async def test_a_tracers_span_around_ours_is_the_same_call_even_without_usage(db):
    no_usage = {"input_tokens": None, "output_tokens": None}
    # The inner span, the outer one's usage, and the requests that they stand for.
    cases = [({}, {}, 1), ({}, no_usage, 1), ({"outcome": "refused"}, no_usage, 0)]
    cases += [({}, {"output_tokens": 1}, 2), ({}, {"model": "o3"}, 2)]
    at, expected = time.time() - 5000, 0
    for (inner, outer, calls), step in itertools.product(cases, (1, -1)):
        at += 101
        entries = [
            *entries_of(our_span(at=at, **inner)),
            timed(at - 2, at + 1.5, "tracer", **outer),
        ]
        for entry in entries[::step]:
            await db.write(record, RULES, [entry])

        expected += calls
        totals = await db.read(agreed_totals)
        assert (totals["calls"], totals["unpriced"]) == (expected, 0), (inner, outer, step)


async def test_a_twin_that_two_replicas_find_at_once_is_taken_back_by_one(db):
    twins = entries_of(foreign_span())
    await db.write(record, RULES, twins)

    found = await asyncio.gather(*(db.write(stop_counting, twins) for _ in range(2)))

    assert sorted(map(len, found)) == [0, 1]
