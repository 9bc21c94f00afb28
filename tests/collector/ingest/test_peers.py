"""Other projects' real instrumentors and exporters, each in an environment of its own."""

import shutil
from decimal import Decimal

import pytest

from tests.support.environments import new_environment, run
from tests.support.peers import BASE, PEERS, exporting_to
from tests.support.postgres import require
from tests.support.provider import Reply

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(900)]

PYTHON_PROGRAM = """
import pkgutil, sys
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

url, *instrumentors = sys.argv[1:]
tracing = TracerProvider()
tracing.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(tracing)
for name in instrumentors:
    pkgutil.resolve_name(name)().instrument(tracer_provider=tracing)

from langchain_anthropic import ChatAnthropic
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import ChatOpenAI

config = {"metadata": {"tenant": "acme"}}
for model in (
    ChatOpenAI(model="gpt-4o", base_url=url + "/v1", api_key="none", stream_usage=True),
    ChatAnthropic(model="claude-sonnet-4-6", base_url=url, api_key="none", max_tokens=2000),
):
    chain = ChatPromptTemplate([("user", "{question}")]) | model | StrOutputParser()
    chain.invoke({"question": "A private question " * 100}, config)
    list(chain.stream({"question": "Another private question " * 100}, config))
tracing.shutdown()
"""

JAVASCRIPT_PROGRAM = """
const { OTLPTraceExporter } = require("@opentelemetry/exporter-trace-otlp-http");
const { BasicTracerProvider, BatchSpanProcessor } = require("@opentelemetry/sdk-trace-base");

const spanProcessors = [new BatchSpanProcessor(new OTLPTraceExporter())];
const tracing = new BasicTracerProvider({ spanProcessors });

async function main() {
  for (let call = 0; call < 4; call++) {
    const span = tracing.getTracer("app").startSpan("chat gpt-4o");
    const answer = await fetch(process.argv[2] + "/v1/chat/completions", {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({ model: "gpt-4o", messages: [{ role: "user", content: "Hello" }] }),
    });
    const { id, usage } = await answer.json();
    span.setAttributes({
      "gen_ai.operation.name": "chat",
      "gen_ai.provider.name": "openai",
      "gen_ai.request.model": "gpt-4o",
      "gen_ai.response.id": id,
      "gen_ai.usage.input_tokens": usage.prompt_tokens,
      "gen_ai.usage.output_tokens": usage.completion_tokens,
      "spendfuse.label.tenant": "acme",
    });
    span.end();
  }
  await tracing.shutdown();
}
main();
"""


@pytest.fixture(scope="module", params=PEERS)
def peer(request, tmp_path_factory):
    packages, instrumentors, has_metadata = PEERS[request.param]
    commands = new_environment(tmp_path_factory.mktemp("peer"), *BASE, *packages)
    return commands / "python", instrumentors, has_metadata


@pytest.fixture(scope="module")
def node_project(tmp_path_factory):
    require(shutil.which("npm"), "npm is not installed")
    folder = tmp_path_factory.mktemp("node")
    packages = [
        f"@opentelemetry/{n}" for n in ("api", "sdk-trace-base", "exporter-trace-otlp-http")
    ]
    run("npm", "install", "--ignore-scripts", "--no-audit", "--prefix", folder, *packages)
    (folder / "app.js").write_text(JAVASCRIPT_PROGRAM)
    return folder


def assert_equals_bill(total, provider):
    assert total["calls"] == len(provider.requests) == 4
    assert total["input_tokens"] == provider.input_tokens
    assert total["output_tokens"] == provider.output_tokens
    assert Decimal(total["usd"]) == provider.bill_usd


def test_an_instrumentor_gives_the_providers_bill(peer, provider, start_collector, database_url):
    python, instrumentors, has_metadata = peer
    collector = start_collector(None, database_url)
    provider.always(Reply(tokens=200, cache_read_tokens=64))

    run(python, "-c", PYTHON_PROGRAM, provider.url, *instrumentors, env=exporting_to(collector))

    assert_equals_bill(collector.total(**{"tenant": "acme"} if has_metadata else {}), provider)
    assert collector.total()["calls"] == 4
    assert {row["provider"] for row in collector.spend(by="provider")} == {"openai", "anthropic"}


def test_the_javascript_exporter_gives_the_providers_bill(
    node_project, provider, start_collector, database_url
):
    collector = start_collector(None, database_url)

    run("node", "app.js", provider.url, env=exporting_to(collector), cwd=node_project)

    assert_equals_bill(collector.total(tenant="acme"), provider)
