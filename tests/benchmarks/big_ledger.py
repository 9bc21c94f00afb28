"""Makes realistic traffic, and fills a database with it through the collector's own ingest.

python -m tests.benchmarks.big_ledger sqlite:////tmp/big.db --calls 2000000
"""

import argparse
import asyncio
import itertools
import random
import time
from dataclasses import dataclass

from spendfuse.rules.loader import parse_rules
from spendfuse_collector.control.live_rules import offer
from spendfuse_collector.ingest.recording import record
from spendfuse_collector.store.database import Database
from spendfuse_collector.store.entries import Entry

RULES = """
timezone: Europe/Berlin
labels: {plan: plan}
rules:
  - {name: conversation, per: session, limit: {usd: 500}}
  - {name: tenant-daily, per: tenant, window: day, limit: {usd: 5000}}
  - {name: company, window: month, limit: {usd: 5000000}}
"""
# A stage: its provider, its model, and nano-dollars for a token in and out.
STAGES = {
    "triage": ("openai", "gpt-4o-mini", 150, 600),
    "research": ("anthropic", "claude-sonnet-4-6", 3000, 15_000),
    "answer": ("openai", "gpt-4o", 2500, 10_000),
    "review": ("google", "gemini-2.5-pro", 1250, 10_000),
    "summary": ("openai", "gpt-4o-mini", 150, 600),
}


@dataclass(frozen=True)
class Traffic:
    """Runs of a few calls. Sessions are drawn evenly all month, which is hardest on rollups."""

    calls: int = 100_000
    tenants: int = 1000
    sessions: int = 20_000
    days: float = 30
    calls_a_run: int = 4  # on average
    seed: int = 0

    def entries(self, ours=True):
        """Oldest first, ending now. `ours=False` leaves the runs to be told by their traces."""
        draw = random.Random(self.seed)
        step_ns = max(int(self.days * 86_400e9 / self.calls), 1000)
        times = itertools.count(time.time_ns() - step_ns * self.calls, step_ns)
        runs = (self._run(draw, times, ours) for _ in itertools.count())
        return itertools.islice(itertools.chain.from_iterable(runs), self.calls)

    def _run(self, draw, times, ours):
        session = draw.randrange(self.sessions)
        tenant = session % self.tenants
        shared = {
            "service": "support" if session % 7 else "search",
            "tenant": f"tenant-{tenant}",
            "user": f"user-{session // 4 // self.tenants}-{tenant}",
            "session": f"session-{session}",
            "plan": "paid" if tenant % 5 == 0 else "free",
        }
        trace_id, parent_span_id = draw.randbytes(16), draw.randbytes(8)
        input_tokens = int(draw.lognormvariate(6.5, 0.8))
        for _ in range(draw.randint(1, 2 * self.calls_a_run - 1)):
            stage = draw.choice(tuple(STAGES))
            provider, model, input_rate, output_rate = STAGES[stage]
            output_tokens, ended_ns = draw.randint(20, 800), next(times)
            yield Entry(
                ended_ns,
                trace_id,
                draw.randbytes(8),
                trace_id.hex(),
                shared | {"provider": provider, "model": model, "stage": stage, "node": stage},
                started_ns=ended_ns - output_tokens * 10**7,
                parent_span_id=parent_span_id,
                ours=ours,
                input_tokens=input_tokens,
                output_tokens=output_tokens,
                cost_nano_usd=input_tokens * input_rate + output_tokens * output_rate,
                response_id=f"chatcmpl-{draw.randbytes(12).hex()}",
            )
            input_tokens += output_tokens


def in_batches(items, size):
    items = iter(items)
    while batch := list(itertools.islice(items, size)):
        yield batch


async def fill(database_url, entries, rules_text=RULES):
    """Record the entries under the rules, and return their cost in nano-dollars."""
    rules, nano_usd = parse_rules(rules_text, "rules"), 0
    async with Database(database_url) as db:
        await db.write(offer, "serve", rules, "start")
        for batch in in_batches(entries, 4096):
            recorded = await db.write(record, rules, batch)
            nano_usd += sum(entry.cost_nano_usd for entry in recorded.new)
    return nano_usd


def traffic_options(parser):
    for name, default in vars(Traffic()).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)


def traffic_from(options):
    return Traffic(**{name: getattr(options, name) for name in vars(Traffic())})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("database_url")
    traffic_options(parser)
    options = parser.parse_args()
    began = time.monotonic()
    nano_usd = asyncio.run(fill(options.database_url, traffic_from(options).entries()))
    print("| Calls | Dollars | Seconds |\n|---|---|---|")
    print(f"| {options.calls:,} | {nano_usd / 1e9:,.2f} | {time.monotonic() - began:.0f} |")


if __name__ == "__main__":
    main()
