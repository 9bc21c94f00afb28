"""Other projects' LangChain instrumentors, and how they reach a collector."""

_OFFICIAL = "opentelemetry.instrumentation.genai.langchain:LangChainInstrumentor"
_OPENLLMETRY = "opentelemetry.instrumentation.langchain:LangchainInstrumentor"
_OPENINFERENCE = "openinference.instrumentation.langchain:LangChainInstrumentor"
# Name: packages, instrumentors, and whether the run's metadata reaches the model spans.
PEERS = {
    "official": (["opentelemetry-instrumentation-genai-langchain>=1.0b0"], [_OFFICIAL], False),
    "openllmetry": (["opentelemetry-instrumentation-langchain"], [_OPENLLMETRY], True),
    "openinference": (["openinference-instrumentation-langchain"], [_OPENINFERENCE], True),
    "openllmetry on LangChain and on the SDK": (
        ["opentelemetry-instrumentation-langchain", "opentelemetry-instrumentation-openai"],
        [_OPENLLMETRY, "opentelemetry.instrumentation.openai:OpenAIInstrumentor"],
        True,
    ),
}
BASE = [
    "langchain",
    "langchain-openai",
    "langchain-anthropic",
    "opentelemetry-sdk",
    "opentelemetry-exporter-otlp-proto-http",
]


def exporting_to(collector):
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_EXPORTER_OTLP_HEADERS": f"authorization=Bearer%20{collector.tokens['app']}",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
    }
