"""A LangChain program that does as its standard input says: a JSON order a line, each answered."""

import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import spendfuse
from tests.support.provider_clients import chat_model


def obey(url, calls=1, threads=1, labels=None, stop_at=("exhausted", "too_large"), **options):
    """Each thread makes calls until it has made enough, or one is refused for good."""
    model = chat_model(url, "openai", **options)

    def work(_):
        outcomes = Counter()
        for _ in range(calls):
            try:
                model.invoke("hi", {"metadata": labels or {}})
                outcomes["ok"] += 1
            except spendfuse.BudgetExceeded as stop:
                outcomes[stop.cause] += 1
                if stop.cause in stop_at:
                    break
        return outcomes

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(work, range(threads)), Counter())


if __name__ == "__main__":
    spendfuse.SpendfuseInstrumentor().instrument()
    for line in sys.stdin:
        print(json.dumps(obey(sys.argv[1], **json.loads(line))), flush=True)
