"""A report is read as genai-prices itself reads it."""

import random

import pytest

from spendfuse.pricing.catalog import find_provider
from spendfuse.providers.extraction import extract

FORMATS = [
    *(("openai", flavor) for flavor in ("chat", "responses")),
    *((provider, "default") for provider in ("anthropic", "google", "aws", "perplexity")),
]


def place(report, path, value):
    step, *rest = [path] if isinstance(path, str) else path
    if not rest:
        report[step] = value
    elif isinstance(rest[0], str):
        place(report.setdefault(step, {}), rest, value)
    else:
        item = {rest[0].field: rest[0].match.equals}
        report.setdefault(step, []).append(item)
        place(item, rest[1:], value)


@pytest.mark.parametrize(("provider", "flavor"), FORMATS)
def test_random_reports(provider, flavor):
    extractor = next(e for e in find_provider(provider).extractors if e.api_flavor == flavor)
    rng, read = random.Random(5), 0
    for _ in range(300):
        report = {"unknown": 7}
        for mapping in extractor.mappings:
            if rng.random() < 0.8:
                place(report, mapping.path, rng.choice([None, 0, "9", *rng.sample(range(999), 9)]))
        usage = extract(provider, flavor, report)
        try:
            expected = vars(extractor.extract({extractor.root: report})[1])
        except ValueError:
            assert usage is None
            continue
        counts = dict(usage.details or {}) | {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cache_read_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
            "output_reasoning_tokens": usage.reasoning_tokens,
        }
        assert {k: n for k, n in counts.items() if n} == {k: n for k, n in expected.items() if n}
        read += 1
    assert read > 50
