import base64
import json
import random

import pytest
from click.testing import CliRunner
from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from spendfuse_collector.cli.main import main
from tests.support import wasteful_programs
from tests.support.spans import export_request, our_span


def spendfuse(*arguments, env=None):
    return CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)


def exported_line(request):
    """As the OpenTelemetry Collector's file exporter writes it: ids in hex, enums as numbers."""
    body = MessageToDict(request, use_integers_for_enums=True)
    for resource in body["resourceSpans"]:
        for span in (span for scope in resource["scopeSpans"] for span in scope["spans"]):
            for key in {"traceId", "spanId", "parentSpanId"} & span.keys():
                span[key] = base64.b64decode(span[key]).hex()
    return json.dumps(body) + "\n"


@pytest.fixture
def chat_spans(guarded, provider, tmp_path):
    """A file of the twenty-turn chat's spans: out of order, some twice, the last line cut short."""
    spans = guarded()
    wasteful_programs.twenty_turns(provider, provider.chat())
    lines = [exported_line(encode_spans([span])) for span in spans.all()]
    lines += lines[:10]
    random.Random(1).shuffle(lines)
    path = tmp_path / "spans.jsonl"
    path.write_text("".join(lines) + lines[0][:50])
    return path


def test_audit_and_report_read_a_file_of_exported_spans(chat_spans, provider):
    audit = spendfuse("audit", "--file", chat_spans, "--json")
    report = spendfuse("report", "--file", chat_spans, "--json")

    [finding] = json.loads(audit.stdout)["findings"]
    assert finding["kind"] == "resent_history"
    assert 63_000 <= finding["tokens"] <= 75_000
    assert "lines skipped: 1" in audit.stderr
    [total] = json.loads(report.stdout)["rows"]
    assert (total["calls"], float(total["usd"])) == (20, float(provider.bill_usd))
    assert "customer" not in chat_spans.read_text()


def test_a_finding_is_printed_with_its_place_evidence_saving_and_rule(chat_spans):
    printed = " ".join(spendfuse("audit", "--file", chat_spans).stdout.split())

    assert "Audited 20 calls, costing $0.234." in printed
    assert "1. History is sent again on every turn (resent_history)" in printed
    assert "stage chat. $0.166 spent" in printed
    assert "about $0.105 can be saved" in printed
    assert "of 77,500 input tokens" in printed
    assert "limit: {messages: 10} action: trim" in printed


def test_a_file_is_audited_whole_and_its_labels_stay_text(tmp_path):
    stage = "\x1b[2Jstage"
    spans = [our_span("0.01", stage=stage, at=1_790_000_000 + day * 86_400) for day in range(20)]
    path = tmp_path / "spans.jsonl"
    path.write_text(exported_line(export_request([*spans, our_span("5", stage=stage)])))
    printed = spendfuse("audit", "--file", path).stdout

    assert "Audited 21 calls" in printed
    assert "[2Jstage" in printed
    assert "\x1b" not in printed


def test_a_file_of_something_else_is_refused_by_name(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("not spans\n")
    result = spendfuse("audit", "--file", path)

    assert result.exit_code == 1
    assert "notes.txt holds no spans" in result.stderr


def test_json_is_what_the_route_returns(start_collector):
    collector = start_collector()
    collector.send(our_span(tenant="acme"), our_span(tenant="globex"))
    result = spendfuse("audit", "tenant=acme", "--json", env=collector.cli_env)

    assert json.loads(result.stdout) == collector.read.get("/v1/audit?tenant=acme").json()
    assert "No waste found." in spendfuse("audit", env=collector.cli_env).stdout


def test_an_empty_ledger_says_how_to_fill_it():
    assert "spendfuse run" in spendfuse("audit").stdout
