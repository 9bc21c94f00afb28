import time

from spendfuse.rules.model import RuleSet
from spendfuse_collector.ingest.recording import record
from spendfuse_collector.reports.runs import cost_distribution, dearest_runs, find_run, run_calls
from tests.support.ledger import entries_of
from tests.support.spans import our_span


async def test_runs_are_summed_across_batches_ranked_and_binned(db):
    now = time.time()
    stop = {"spendfuse.rule": "request", "spendfuse.cause": "exhausted"}
    for made in (
        our_span("0.6", run="long", tenant="a", plan="paid", at=now - 10),
        our_span("0.95", run="single", tenant="b", model="o3", at=now - 20),
        our_span("0.91", run="other", tenant="b", at=now - 5000),
        our_span("0.5", run="long", tenant="a", plan="paid", at=now - 30),
        our_span(outcome="refused", run="long", tenant="a", attributes=stop, at=now),
    ):
        await db.write(record, RuleSet(), entries_of(made))

    async def ranked(*bounds, **options):
        return [run.run_id for run in await db.read(dearest_runs, *bounds, **options)]

    assert await ranked() == ["long", "single", "other"]
    assert await ranked(limit=1, offset=1) == ["single"]
    assert await ranked(now - 100, now - 25) == ["long"]
    assert await ranked(where={"tenant": "b"}) == ["single", "other"]
    assert await ranked(where={"plan": "paid"}) == ["long"]
    assert await ranked(where={"model": "o3"}) == ["single"]
    assert await db.read(cost_distribution) == [(9 * 10**8, 10**9, 2), (10**9, 2 * 10**9, 1)]
    assert await db.read(cost_distribution, where={"tenant": "a"}) == [(10**9, 2 * 10**9, 1)]
    run = await db.read(find_run, "long")
    assert (run.totals.calls, run.totals.refused, run.stopped_by) == (2, 1, "request")
    assert [c.cost_nano_usd for c in await db.read(run_calls, run)] == [5 * 10**8, 6 * 10**8, 0]
