import gzip
import json
import random
import time

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from spendfuse_collector.ingest import intake
from tests.support.collector import PROTOBUF, ThreadCollector
from tests.support.spans import as_json, export_request, foreign_span, our_span, span

JSON = {"content-type": "application/json; charset=utf-8"}
GZIP = {"content-encoding": "gzip"}
RULES = "rules: [{name: daily, per: tenant, window: day, limit: {usd: 100}}]"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with ThreadCollector(tmp_path_factory.mktemp("otlp")) as collector:
        yield collector


def post(collector, body, headers):
    return collector.app.post("/v1/traces", content=body, headers=headers)


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("count", [1, 700])
@pytest.mark.parametrize("headers", [PROTOBUF, JSON], ids=["protobuf", "json"])
def test_each_encoding_is_counted_and_answered_in_kind(shared, request, headers, count, gzipped):
    tenant = request.node.name
    spans = export_request([foreign_span(tenant=tenant) for _ in range(count)])
    body = json.dumps(as_json(spans)).encode() if headers is JSON else spans.SerializeToString()

    answer = post(
        shared, gzip.compress(body) if gzipped else body, headers | (GZIP if gzipped else {})
    )

    assert answer.status_code == 200
    assert answer.headers["content-type"] == headers["content-type"].partition(";")[0]
    assert answer.content == (b"{}" if headers is JSON else b"")
    assert shared.total(tenant=tenant)["calls"] == count


def test_json_ids_are_hex_in_either_case_and_integers_may_be_numbers(shared):
    request = export_request([foreign_span(tenant="hex")])
    body = as_json(request)
    [one] = body["resourceSpans"][0]["scopeSpans"][0]["spans"]
    one |= {"traceId": one["traceId"].upper(), "endTimeUnixNano": int(one["endTimeUnixNano"])}
    one["fromTheFuture"] = {"key": 1}
    for attribute in one["attributes"]:
        if "intValue" in attribute["value"]:
            attribute["value"]["intValue"] = int(attribute["value"]["intValue"])

    assert post(shared, json.dumps(body), JSON).json() == {}
    assert shared.total(tenant="hex")["usd"] == "0.015"
    post(shared, request.SerializeToString(), PROTOBUF)
    assert shared.total(tenant="hex")["calls"] == 1


def test_the_stock_exporter_is_understood(shared):
    headers = {"authorization": f"Bearer {shared.tokens['app']}"}
    exporter = OTLPSpanExporter(
        f"{shared.url}/v1/traces", headers=headers, compression=Compression.Gzip
    )
    tracing = TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(exporter))
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "gpt-4o",
        "gen_ai.usage.input_tokens": 2000,
        "gen_ai.usage.output_tokens": 1000,
        "tenant": "stock",
    }
    tracing.get_tracer("app").start_span("chat", attributes=attributes).end()
    tracing.shutdown()

    assert shared.total(tenant="stock")["usd"] == "0.015"


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (random.Random(0).randbytes(300), PROTOBUF, 400),
        (export_request([foreign_span()]).SerializeToString()[:-9], PROTOBUF, 400),
        (b"not gzip", PROTOBUF | GZIP, 400),
        (gzip.compress(bytes(99))[:-9], PROTOBUF | GZIP, 400),
        (b"{", JSON, 400),
        (b"[]", JSON, 400),
        (b'{"resourceSpans": 3}', JSON, 400),
        (b'{"resourceSpans": [{"scopeSpans": [7]}]}', JSON, 400),
        (b"[" * 100_000, JSON, 400),
        (b"[]," * 2_000_000, JSON, 413),
        (b"\n\0" * 200_000, PROTOBUF, 413),
        (gzip.compress(b" " * (20 * 2**20 + 1), 1), JSON | GZIP, 413),
        (bytes(20 * 2**20 + 1), PROTOBUF, 413),
        (b"", {"content-type": "text/plain"}, 415),
        (b"", PROTOBUF | {"content-encoding": "br"}, 415),
    ],
    ids=lambda value: str(len(value)) if isinstance(value, bytes) else None,
)
def test_a_bad_request_gets_a_status_in_its_own_encoding(shared, body, headers, status):
    answer = post(shared, body, headers)

    assert answer.status_code == status
    is_json = "json" in headers["content-type"]
    assert answer.json()["message"] if is_json else Status.FromString(answer.content).message


def test_a_body_of_unstated_length_is_cut_off_at_the_limit(shared):
    assert post(shared, (bytes(2**20) for _ in range(21)), PROTOBUF).status_code == 413


def test_an_empty_request_succeeds(shared):
    assert post(shared, b"", PROTOBUF).status_code == 200
    assert post(shared, b"{}", JSON).status_code == 200


def test_a_wrong_path_is_never_a_redirect(shared):
    assert shared.app.post("/v1/traces/", headers=PROTOBUF).status_code == 404


def test_overload_is_a_503_that_an_exporter_will_retry(shared, monkeypatch):
    body = export_request([foreign_span(tenant="busy")]).SerializeToString()
    with monkeypatch.context() as patch:
        patch.setattr(intake, "_WAITING_BYTES", 100)
        answer = post(shared, body, PROTOBUF)

    assert (answer.status_code, answer.headers["retry-after"]) == (503, "2")
    assert post(shared, body, PROTOBUF).status_code == 200
    assert shared.total(tenant="busy")["calls"] == 1


def test_bad_spans_are_rejected_and_spoil_nothing(start_collector, database_url):
    collector = start_collector(RULES, database_url)
    bad = [
        foreign_span(input_tokens=-5),
        foreign_span(output_tokens=2**62),
        foreign_span(input_tokens=float("nan")),
        foreign_span(input_tokens="many"),
        foreign_span(input_tokens=True),
        foreign_span(attributes={"gen_ai.usage.cost": -1.0}),
        foreign_span(attributes={"gen_ai.usage.cost": float("inf")}),
        foreign_span(at=0),
        foreign_span(at=time.time() + 10**8),
        foreign_span(trace_id=b"short"),
        foreign_span(span_id=bytes(8)),
        our_span(-1),
        our_span(10**9),
        our_span(outcome="splendid"),
        our_span(attributes={"spendfuse.requests": -1}),
    ]

    answer = collector.export([foreign_span(), *bad, span({"http.method": "GET"}), our_span()])

    assert answer.rejected_spans == len(bad)
    assert "clock" in answer.error_message
    assert (collector.total()["calls"], collector.total()["usd"]) == (2, "0.03")


def test_odd_text_is_mended_and_its_call_counts(start_collector, database_url):
    collector = start_collector(RULES, database_url)
    noise = random.Random(0).randbytes(50_000).hex()
    spans = [
        foreign_span(tenant="a\0b", response_id="\0"),
        foreign_span(tenant=noise + "1", session=noise),
        foreign_span(tenant=noise + "2"),
        foreign_span(tenant="BROKEN"),
        foreign_span(tenant="many", **{f"label{n}": "\U0001f600" * 300 for n in range(500)}),
        our_span(tenant="x", run="\0" + noise, attributes={"spendfuse.shape": "\0"}),
    ]
    body = export_request(spans).SerializeToString().replace(b"BROKEN", b"ok\xed\xa0\x80!")
    surrogate = json.dumps(as_json(export_request([foreign_span(tenant="LONE")])))

    answer = ExportTraceServiceResponse.FromString(post(collector, body, PROTOBUF).content)
    assert not answer.HasField("partial_success")
    assert post(collector, surrogate.replace("LONE", "\\ud800"), JSON).json() == {}

    rows = collector.spend(by="tenant")
    assert [row["calls"] for row in rows] == [1] * 7
    assert "a\ufffdb" in [row["tenant"] for row in rows]
    assert max(len(row["tenant"]) for row in rows) == 256


def test_prompt_text_is_never_stored(start_collector):
    collector = start_collector()
    text = "the-patient-has-a-cough"
    keys = ("gen_ai.input.messages", "gen_ai.prompt.0.content", "input.value", "ai.prompt")
    attributes = dict.fromkeys(keys, text) | {"metadata": json.dumps({"question": text})}
    leaky = foreign_span(tenant="clinic", attributes=attributes)
    leaky.name = leaky.status.message = text
    collector.send(leaky)
    collector.stop()

    stored = b"".join(path.read_bytes() for path in collector.home.glob("*.db*"))
    assert b"clinic" in stored
    assert text.encode() not in stored


def test_others_spans_count_toward_budgets_in_their_own_window(start_collector, database_url):
    collector = start_collector(RULES, database_url)

    collector.send(foreign_span(tenant="a"), foreign_span(tenant="a", at=time.time() - 2 * 86_400))

    [budget] = collector.read.get("/v1/budgets").json()["rows"]
    assert budget["spent"] == "0.015"
    assert [row["usd"] for row in collector.spend(by="day")] == ["0.015", "0.015"]
