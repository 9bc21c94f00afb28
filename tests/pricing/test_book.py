"""The price book agrees with genai-prices, and is honest where there is no price."""

import random
import time
from datetime import UTC, datetime
from decimal import Decimal, localcontext

import genai_prices
import pytest

from spendfuse.pricing.book import PriceBook
from spendfuse.pricing.catalog import price_list
from spendfuse.pricing.usage import Reading, Usage
from spendfuse.rules.loader import parse_rules
from spendfuse.rules.model import RuleSet

NOW = datetime(2027, 1, 1, 12, tzinfo=UTC).timestamp()
YEAR_SECONDS = 365 * 86400
THOUSANDS = Usage(1000, 1000)
UNPRICED = (None, "unpriced")
ARN = "arn:aws:bedrock:eu-west-1:000000000000:application-inference-profile/abc"


def book(rules_text=""):
    return PriceBook(parse_rules(rules_text, "test") if rules_text else RuleSet())


def cost(provider, model, usage=THOUSANDS, rules="", **facts):
    facts["model"] = facts.pop("answered", None)
    return book(rules).cost(provider, model, Reading(usage, **facts), NOW)


def random_usage(rng):
    size = rng.choice([100, 50_000, 150_000, 900_000])
    counts = {
        "input_tokens": size + rng.randrange(size),
        "output_tokens": rng.randrange(1000, 9000),
    }
    for part in ("cache_read", "cache_write", "input_audio", "input_image"):
        counts[f"{part}_tokens"] = rng.choice([0, rng.randrange(size // 4)])
    for part in ("output_reasoning", "output_audio", "output_image"):
        counts[f"{part}_tokens"] = rng.choice([0, rng.randrange(300)])
    counts["cache_write_1h_tokens"] = counts["cache_write_tokens"] // 3
    for medium in ("audio", "image"):
        both = min(counts["cache_read_tokens"], counts[f"input_{medium}_tokens"])
        counts[f"cache_{medium}_read_tokens"] = both // 2
    counts["web_searches"] = rng.choice([0, 0, 3])
    details = {key: count for key, count in counts.items() if count}
    totals = ("input", "output", "cache_read", "cache_write", "output_reasoning")
    return counts, Usage(*(details.pop(f"{total}_tokens", 0) for total in totals), details)


def test_every_listed_model_costs_what_genai_prices_says_to_the_nano_dollar():
    rng, prices, compared = random.Random(1), book(), 0
    for provider in price_list().providers:
        for model in provider.models:
            contexts = [{}, *(variant.when for variant in model.price_variants or ())]
            for context in contexts * 2:
                tier = next(iter(context.values()), None)
                if not context.keys() <= {"service_tier", "speed", "processing"}:
                    continue
                counts, usage = random_usage(rng)
                at = NOW + rng.uniform(-0.5, 0.2) * YEAR_SECONDS
                nano_usd, _ = prices.cost(provider.id, model.id, Reading(usage, tier=tier), at)
                try:
                    expected = genai_prices.calc_price(
                        genai_prices.Usage(**counts),
                        model.id,
                        provider_id=provider.id,
                        genai_request_timestamp=datetime.fromtimestamp(at, UTC),
                        price_context=context,
                    )
                except (LookupError, ValueError):
                    continue  # an id that is no model's name, or overlapping counts
                if nano_usd is None:
                    rates = expected.model_price
                    assert not (rates.input_mtok or rates.output_mtok), model.id
                    continue
                assert abs(nano_usd - expected.total_price * 10**9) <= Decimal("0.50001"), model.id
                compared += 1
    assert compared > 4000


def test_no_call_costs_more_than_its_rates_allow():
    rng, prices, checked = random.Random(2), book(), 0
    for provider in price_list().providers:
        for model in provider.models[:60]:
            _, usage = random_usage(rng)
            tier = rng.choice([None, "flex", "priority", "fast"])
            rates = prices.rates(provider.id, model.id, tier, usage.input_tokens)
            nano_usd, _ = prices.cost(provider.id, model.id, Reading(usage, tier=tier), time.time())
            if nano_usd is not None:
                bound = (
                    usage.input_tokens * rates.input_nano + usage.output_tokens * rates.output_nano
                )
                bound += (
                    rates.request_nano + usage.details.get("web_searches", 0) * rates.tool_call_nano
                )
                assert nano_usd <= bound + 1, model.id
                checked += 1
    assert checked > 500


def test_rates_leave_out_what_a_request_cannot_incur():
    def input_nano(model, tokens=1000, **request):
        return book().rates("", model, None, tokens, **request).input_nano

    assert input_nano("claude-sonnet-4-5") == 6000
    assert input_nano("claude-sonnet-4-5", cache_writes=False) == 3000
    assert input_nano("gpt-audio-mini", media=False) < input_nano("gpt-audio-mini")
    assert input_nano("gpt-5.6-sol", cache_writes=False) == input_nano("gpt-5.6-sol")
    assert input_nano("gpt-5.6-sol", 300_000) == 2 * input_nano("gpt-5.6-sol")


@pytest.mark.parametrize(
    ("provider", "model"),
    [
        ("openai", "house-model"),
        ("groq", "gpt-4o"),
        ("aws", ARN),
        ("cerebras", "qwen-3-coder-480b"),  # listed, with no rates
        ("", ""),
        ("openai", "gpt-4o" * 10_000),
    ],
    ids=range(6),
)
def test_a_model_with_no_price_is_unpriced(provider, model):
    assert cost(provider, model) == UNPRICED
    assert book().rates(provider, model, None, 1000) is None


@pytest.mark.parametrize(
    ("provider", "model"), [("ollama", "gpt-oss:20b"), ("local", "x"), ("google", "gemma-3")]
)
def test_local_and_free_models_cost_nothing(provider, model):
    assert cost(provider, model) == (0, "list")


@pytest.mark.parametrize(
    ("provider", "model", "same_as"),
    [
        ("azure.ai.openai", "gpt-4o", "azure"),
        ("gcp.vertex_ai", "models/gemini-2.5-flash", "google"),
        ("aws.bedrock", "us.amazon.nova-micro-v1:0", "aws"),
        ("x_ai", "grok-4.3", "x-ai"),
        ("mistral_ai", "mistral-small-latest", "mistral"),
        ("openai", "anthropic/claude-sonnet-4-5", ""),
    ],
)
def test_other_names_for_a_provider(provider, model, same_as):
    assert cost(provider, model) == cost(same_as, model) != UNPRICED


def test_what_cannot_be_priced_exactly_is_an_estimate():
    assert cost("openai", "gpt-4o") == (12_500_000, "list")
    estimate = (12_500_000, "estimated")
    assert cost("openai", "gpt-4o", tier="scale") == estimate
    assert cost("openai", "gpt-4o", Usage(1000, 1000, details={"code_executions": 1})) == estimate
    assert cost("openai", "gpt-4o", answered="another-model") == estimate
    assert cost("openai", "gpt-4o", Usage(1000, 1000, 2000)) == (15_000_000, "estimated")


def test_a_free_model_does_not_vouch_for_the_one_that_answered():
    asked = "google/gemini-2.0-flash-exp:free"
    assert cost("openrouter", asked, answered="someone/else") == UNPRICED


def test_a_bill_of_zero_is_believed_only_from_openrouter():
    assert cost("openai", "gpt-4o", billed_nano_usd=7) == (7, "provider")
    assert cost("openai", "gpt-4o", billed_nano_usd=0) == (12_500_000, "list")
    assert cost("openrouter", "openai/gpt-4o", billed_nano_usd=0) == (0, "provider")


def test_each_pass_has_its_own_models_price():
    passes = [(None, THOUSANDS), ("gpt-4o-mini", THOUSANDS)]
    assert cost("openai", "gpt-4o", Usage(2000, 2000), passes=passes) == (13_250_000, "list")


def test_bedrock_is_priced_by_the_region_asked_for():
    claude = "anthropic.claude-sonnet-4-5-20250929-v1:0"
    answered = "claude-sonnet-4-5-20250929"
    assert cost("aws", f"global.{claude}", answered=answered) == (18_000_000, "list")
    assert cost("aws", f"us.{claude}", answered=answered) == (19_800_000, "list")


@pytest.mark.parametrize(
    ("prices", "model", "expected"),
    [
        ("house: {input: 0.20, output: 0.60, cache_read: 0.02}", "house", 728_000),
        ("house: {input: 0.20, output: 0.60}", "HOUSE", 800_000),
        ("house: {input: 0, output: 0}", "house", 0),
        ("house: {input: 0.20}", "house", None),
        ("house: {max_output_tokens: 10}", "house", None),
        ("prod: {like: gpt-4o}", "prod", 12_000_000),
        ("prod: {like: gpt-4o, output: 5}", "prod", 7_000_000),
        ("gpt-4o: {output: 5}", "gpt-4o-2024-08-06", 7_000_000),
        ("gpt-4o: {output: 5}, prod: {like: gpt-4o}", "prod", 7_000_000),
        ("gpt-4o: {like: gpt-4o, output: 5}", "gpt-4o", 7_000_000),
        ("a: {like: b}, b: {like: a}", "a", None),
    ],
)
def test_the_users_own_prices(prices, model, expected):
    nano_usd, _ = cost("azure", model, Usage(1000, 1000, 400), f"prices: {{{prices}}}")
    assert nano_usd == expected


def test_an_input_rate_alone_prices_embeddings_but_not_replies():
    prices = book("prices: {house: {input: 0.20, max_output_tokens: 9}, twin: {like: house}}")
    assert prices.rates("openai", "twin", None, 1) is None
    assert prices.rates("openai", "twin", None, 1, output=False).input_nano == 200
    assert prices.max_output_tokens("twin") == 9


def test_the_programs_decimal_precision_changes_nothing():
    with localcontext(prec=1):
        assert cost("openai", "gpt-4o-mini") == (750_000, "list")


@pytest.mark.parametrize(
    ("client", "url", "model", "provider"),
    [
        ("openai", None, "gpt-4o", "openai"),
        ("openai", "https://api.groq.com/openai/v1", "openai/gpt-oss-20b", "groq"),
        ("anthropic", "https://api.deepseek.com/anthropic", "deepseek-chat", "deepseek"),
        ("openai", "https://gateway.example.com/groq/v1", "gpt-4o", "groq"),
        ("openai", "https://gateway.example.com/groq2", "gpt-4o", "azure"),
        ("openai", "https://gateway.example.com.example.org", "gpt-4o", "openai"),
        ("openai", "http://127.0.0.1:8000/v1", "claude-sonnet-4-5", "anthropic"),
        ("openai", "http://127.0.0.1:8000/v1", "house-model", "openai"),
        ("groq", "http://127.0.0.1:8000", "gpt-4o", "groq"),
        ("mine", None, "gpt-4o", "openai"),
        ("mine", None, "house-model", "mine"),
    ],
)
def test_who_bills(client, url, model, provider):
    gateway = "https://gateway.example.com"
    prices = book(f'providers: {{"{gateway}": azure, "{gateway}/groq": Groq}}')
    assert prices.provider_for(client, url, model) == provider


def test_names_that_mean_nothing_are_problems():
    rules = """
        providers: {"https://a.example.com": grok, "https://b.example.com": local}
        prices: {a: {like: gtp-4o}, b: {output: 1}, c: {like: gpt-4o}, d: {like: c}}
    """
    assert [place for place, _ in book(rules).problems()] == [
        ("providers", "https://a.example.com"),
        ("prices", "a", "like"),
        ("prices", "b"),
    ]


def test_foreign_names_leave_nothing_in_the_shared_price_list():
    listed, prices = price_list(), book()
    before = len(listed._provider_misses), len(listed._lookup_cache)
    for number in range(20):
        prices.cost(f"provider-{number}", f"gpt-4o-{number}", Reading(THOUSANDS), NOW)
    assert (len(listed._provider_misses), len(listed._lookup_cache)) == before
