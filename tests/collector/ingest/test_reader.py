import json
import time
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from spendfuse.rules.loader import parse_rules
from spendfuse.wire import attributes as names
from spendfuse_collector.ingest import otlp_json, otlp_protobuf
from spendfuse_collector.ingest.dialects import DIALECTS, FACTS
from spendfuse_collector.ingest.otlp import BadBody
from spendfuse_collector.ingest.reader import SpanReader
from tests.support.collector import PROTOBUF
from tests.support.ledger import agreed_totals, entries_of
from tests.support.spans import as_json, export_request, foreign_span, our_span, span

RULES = parse_rules("labels: {tenant: org_id, plan: plan}", "rules")
SONNET = "claude-sonnet-4-6"
# Each is one call: 100 tokens in at $3 a million, 600 read from the cache at $0.30, 300 written
# to it at $3.75, and 200 out at $15.
NANO_USD = 100 * 3000 + 600 * 300 + 300 * 3750 + 200 * 15_000
SENDERS = {
    "official": {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.request.model": SONNET,
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.output_tokens": 200,
        "gen_ai.usage.cache_read.input_tokens": 600,
        "gen_ai.usage.cache_creation.input_tokens": 300,
        "gen_ai.conversation.id": "s1",
        "spendfuse.label.tenant": "acme",
    },
    "older openllmetry": {
        "llm.request.type": "chat",
        "gen_ai.system": "Anthropic",
        "gen_ai.request.model": SONNET,
        "gen_ai.usage.prompt_tokens": 1000,
        "gen_ai.usage.completion_tokens": 200,
        "gen_ai.usage.cache_read_input_tokens": 600,
        "gen_ai.usage.cache_creation_input_tokens": 300,
        "traceloop.association.properties.org_id": "acme",
        "traceloop.association.properties.thread_id": "s1",
    },
    "openinference": {
        "openinference.span.kind": "LLM",
        "llm.model_name": SONNET,
        "llm.provider": "anthropic",
        "llm.token_count.prompt": 1000,
        "llm.token_count.completion": 200,
        "llm.token_count.prompt_details.cache_read": 600,
        "llm.token_count.prompt_details.cache_write": 300,
        "session.id": "s1",
        "metadata": json.dumps({"tenant": "not this", "org_id": "acme"}),
    },
    "langfuse": {
        "langfuse.observation.type": "generation",
        "langfuse.observation.model.name": SONNET,
        "langfuse.observation.usage_details": json.dumps(
            {
                "input": 100,
                "output": 150,
                "output_reasoning": 50,
                "input_cache_read": 600,
                "cache_creation_input_tokens": 300,
                "total": 1200,
            }
        ),
        "session.id": "s1",
        "langfuse.trace.metadata.tenant_id": "acme",
    },
    "older vercel": {
        "ai.operationId": "ai.generateText.doGenerate",
        "ai.model.id": SONNET,
        "ai.model.provider": "anthropic.messages",
        "ai.usage.promptTokens": 1000.0,
        "ai.usage.completionTokens": "200",
        "ai.usage.cachedInputTokens": 600,
        "ai.usage.inputTokenDetails.cacheWriteTokens": 300,
        "ai.telemetry.metadata.tenant": "acme",
        "ai.telemetry.metadata.sessionId": "s1",
    },
}


@pytest.mark.parametrize("sender", SENDERS)
def test_each_dialect_gives_the_same_call(sender):
    [entry] = entries_of(span(SENDERS[sender]), rules=RULES)

    assert (entry.input_tokens, entry.output_tokens, entry.cost_nano_usd) == (1000, 200, NANO_USD)
    assert entry.labels == {
        "service": "app",
        "provider": "anthropic",
        "model": SONNET,
        "tenant": "acme",
        "session": "s1",
    }


@pytest.mark.parametrize(("provider", "total"), [("anthropic", 2600), ("openai", 2000)])
def test_openlit_leaves_cached_tokens_out_for_anthropic_alone(provider, total):
    cached = {"gen_ai.usage.cache_read.input_tokens": 600, "gen_ai.request.user": "ann"}
    made = foreign_span(provider=provider, attributes=cached)

    [entry] = entries_of(made, resource={"telemetry.sdk.name": "openlit"})

    assert (entry.input_tokens, entry.labels["user"]) == (total, "ann")


def test_langfuse_may_hold_usage_in_openais_own_form():
    usage = {
        "prompt_tokens": 50,
        "completion_tokens": 5,
        "prompt_tokens_details": {"cached_tokens": 20},
    }
    made = span(SENDERS["langfuse"] | {"langfuse.observation.usage_details": json.dumps(usage)})

    [entry] = entries_of(made)

    assert (entry.input_tokens, entry.cache_read_tokens, entry.output_tokens) == (50, 20, 5)


@pytest.mark.parametrize(
    "kind",
    [
        {"gen_ai.operation.name": "invoke_agent"},
        {"gen_ai.operation.name": "invoke_workflow"},
        {"gen_ai.operation.name": "execute_tool"},
        {"ai.operationId": "ai.generateText"},
        {"openinference.span.kind": "CHAIN"},
        {"langfuse.observation.type": "agent"},
        {"gen_ai.operation.name": None, "traceloop.span.kind": "workflow"},
    ],
)
def test_a_parent_that_repeats_usage_is_not_charged(kind):
    assert entries_of(foreign_span(attributes=kind)) == []


@pytest.mark.parametrize(
    ("stated", "nano_usd"),
    [
        ({"gen_ai.usage.cost": 0.25}, 250_000_000),
        ({"llm.cost.total": 2}, 2_000_000_000),
        ({"langfuse.observation.cost_details": '{"input": 0.1, "output": 0.2}'}, 300_000_000),
        ({"langfuse.observation.cost_details": '{"input": 0.1, "total": 0.1}'}, 100_000_000),
        ({"gen_ai.usage.cost": 0}, 15_000_000),
    ],
)
def test_a_senders_cost_is_taken_unless_it_is_zero(stated, nano_usd):
    assert entries_of(foreign_span(attributes=stated))[0].cost_nano_usd == nano_usd


@pytest.mark.parametrize(
    "unknown",
    [
        {"model": "house-model", "attributes": {"gen_ai.usage.cost": 0}},
        {"input_tokens": None, "output_tokens": None},
        {"input_tokens": 0, "output_tokens": 0},
    ],
)
def test_an_unknown_cost_is_never_a_silent_zero(unknown):
    assert entries_of(foreign_span(**unknown))[0].cost_source == "unpriced"


def test_the_rules_prices_apply():
    rules = parse_rules("prices: {house-model: {input: 1, output: 2}}", "rules")

    assert entries_of(foreign_span(model="house-model"), rules=rules)[0].cost_nano_usd == 4_000_000


def test_a_provider_has_the_name_that_rules_match():
    [entry] = entries_of(foreign_span(provider="gcp.gemini", model="gemini-2.5-pro"))

    assert entry.labels["provider"] == "google"


def test_a_resources_labels_fill_in_for_a_spans():
    resource = {"spendfuse.label.team": "search", "spendfuse.label.tenant": "default"}

    [entry] = entries_of(foreign_span(tenant=42), resource=resource)

    assert (entry.labels["team"], entry.labels["tenant"]) == ("search", "42")


def test_our_own_spans_are_taken_at_their_word():
    stop = {names.RULE: "daily", names.CAUSE: "exhausted"}
    entries = entries_of(
        our_span("0.5", attributes={names.REQUESTS: 3}),
        our_span(outcome="refused", attributes=stop),
        our_span(None),
        our_span("0.25", source="estimated", outcome="cut"),
        our_span(0, source="cache", attributes={names.REQUESTS: 0}),
    )

    assert [(*entry.figures[:3], *entry.figures[5:]) for entry in entries] == [
        (3, 0, 0, 500_000_000, 0),
        (0, 1, 0, 0, 0),
        (1, 0, 1, 0, 0),
        (1, 0, 0, 250_000_000, 250_000_000),
        (0, 0, 0, 0, 0),
    ]
    assert (entries[1].rule, entries[1].cause) == ("daily", "exhausted")


KEYS = sorted(
    {key for keys in FACTS.values() for key in keys}
    | {dialect.kind_key for dialect in DIALECTS}
    | {value for name, value in vars(names).items() if name.isupper()}
    | {"metadata", "tenant", "spendfuse.label.tenant", "spendfuse.label.x", 'spendfuse.label."'}
)
WORDS = st.sampled_from(
    ["chat", "LLM", "ok", "refused", "gpt-4o", "estimated", "1e400", "\0", "80 usd x"]
)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | WORDS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["input", "total", "tenant", "values", "key"]), inner)
    ),
    max_leaves=6,
)
SCALARS = (
    WORDS
    | st.integers(0, 5000)
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats()
    | st.booleans()
    | st.text()
    | st.binary()
    | ANY_JSON.map(json.dumps)
)
ATTRIBUTES = st.dictionaries(st.sampled_from(KEYS), SCALARS | st.lists(SCALARS), max_size=5)
SPANS = st.builds(
    lambda make, attributes: make(attributes=attributes),
    st.sampled_from([foreign_span, our_span]),
    ATTRIBUTES,
)
FUZZ = {
    "derandomize": True,
    "deadline": None,
    "database": None,
    "suppress_health_check": list(HealthCheck),
}


def test_no_span_fails_its_batch_or_lowers_a_total(start_collector, database_url):
    rules = "rules: [{name: x, per: tenant, window: day, limit: {usd: 1, tokens: 9}, action: kill}]"
    collector = start_collector(rules, database_url)
    totals = [collector.db_read(agreed_totals)]

    @settings(max_examples=40, **FUZZ)
    @given(st.lists(SPANS, min_size=5, max_size=10), st.booleans())
    def check(spans, in_json):
        request = export_request([*spans, foreign_span()])
        body = (
            {"json": as_json(request)}
            if in_json
            else {"content": request.SerializeToString(), "headers": PROTOBUF}
        )
        assert collector.app.post("/v1/traces", **body).status_code == 200
        totals.append(collector.db_read(agreed_totals))
        assert totals[-1]["nano_usd"] >= totals[-2]["nano_usd"] + 15_000_000

    check()


def read_or_refuse(encoding, body):
    """Whatever is read is fit to store. Nothing but `BadBody` may be raised."""
    try:
        batches = encoding.read_batches(body)
    except BadBody:
        return
    for entry in filter(None, READER.read_all(batches, encoding.read_span, Counter())):
        assert min(entry.figures) >= 0
        assert abs(entry.ended_ns / 1e9 - time.time()) < 6 * 365 * 86_400
        assert b"\0" not in "".join(entry.labels.values()).encode()


READER = SpanReader(RULES)


@settings(max_examples=200, **FUZZ)
@given(st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), max_size=4))
def test_damaged_protobuf_is_read_or_refused(damage):
    body = bytearray(export_request([our_span(tenant="a"), foreign_span()]).SerializeToString())
    for place, byte in damage:
        body[int(place * len(body))] = byte
    read_or_refuse(otlp_protobuf, bytes(body))


@settings(max_examples=200, **FUZZ)
@given(st.lists(st.integers(0, 99), max_size=11), ANY_JSON)
def test_json_with_any_part_replaced_is_read_or_refused(path, junk):
    body = {"root": as_json(export_request([our_span(tenant="a")]))}
    holder, key = body, "root"
    for step in path:
        if isinstance(node := holder[key], dict | list) and node:
            holder, key = (
                node,
                (list(node) if isinstance(node, dict) else range(len(node)))[step % len(node)],
            )
    holder[key] = junk
    read_or_refuse(otlp_json, json.dumps(body["root"]).encode())
