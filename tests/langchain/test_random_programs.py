"""Random trees of runnables: the bill never passes the cap, nothing hangs, no hold is left."""

import asyncio
import random
from decimal import Decimal

import pytest
from langchain_core.runnables import RunnableLambda, RunnableParallel

from tests.support.provider import VENDORS, Reply
from tests.support.provider_clients import ON_OLDEST_LANGCHAIN


def model_of(chance, provider):
    vendor = chance.choice(VENDORS[:2] if ON_OLDEST_LANGCHAIN else VENDORS)
    return provider.chat(
        vendor,
        max_tokens=chance.choice([300, 1000, 8000]),
        max_retries=0 if vendor == "google" else chance.choice([0, 2]),  # it sleeps for a second
        timeout=60,
    )


def leaf(chance, models):
    model = chance.choice(models)

    async def read(_):
        return [chunk async for chunk in model.astream("hi")]

    streamed = RunnableLambda(lambda _: list(model.stream("hi")), read)
    return chance.choice([(lambda _: "hi") | model, streamed])


def tree(chance, models, depth):
    if depth == 0:
        return leaf(chance, models)
    first, *rest = (tree(chance, models, depth - 1) for _ in range(chance.randint(2, 3)))
    return chance.choice(
        [
            lambda: first.pipe(*rest),
            lambda: RunnableParallel({str(n): each for n, each in enumerate([first, *rest])}),
            lambda: first.with_fallbacks(rest),
            lambda: first.with_retry(wait_exponential_jitter=False) | rest[0],
            lambda: (lambda _: ["a", "b", "c"]) | first.map(),
        ]
    )()


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 40))]
)
async def test_the_cap_holds(guarded, provider, seed):
    chance = random.Random(seed)
    cap = chance.choice(["0.02", "0.05", "0.10"])
    spans = guarded(f"rules: [{{name: cap, per: process, limit: {{usd: {cap}}}}}]")
    replies = [Reply(status=500), Reply(tokens=9000, chunk_tokens=500)]
    replies += [Reply(tokens=tokens, chunk_tokens=100) for tokens in (10, 200, 900)]
    provider.script(*chance.choices(replies, k=500))
    program = tree(chance, [model_of(chance, provider) for _ in range(4)], 3)

    async def read():
        return [chunk async for chunk in program.astream("go")]

    for _ in range(3):
        run = chance.choice(
            [read, lambda: program.ainvoke("go"), lambda: asyncio.to_thread(program.invoke, "go")]
        )
        try:
            await run()
        except Exception as error:
            assert getattr(error, "cause", "") == "exhausted" or "scripted error" in str(error)

    # Async branches go on after a sibling has failed.
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.gather(*others, return_exceptions=True)
    provider.wait_until_idle()
    async with asyncio.timeout(30):
        while spans.guard.flights:  # streams that a failed branch left unread
            await asyncio.sleep(0.02)
    # This provider generates a whole stream at once, far more than an unread one is taken to cost.
    unread = "cancelled" in spans.of("spendfuse.outcome")
    assert unread or provider.bill_nano_usd == spans.nano_usd()
    assert 0 < spans.nano_usd() <= Decimal(cap) * 10**9
    assert not spans.guard.waiters()
    assert all(account.held == 0 for account in spans.guard._books._process.values())
