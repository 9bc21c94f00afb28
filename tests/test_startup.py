"""Once a variable is set, the program never runs unguarded by accident."""

import pytest

from spendfuse import ConfigurationError
from tests.support.programs import OPENTELEMETRY_INSTRUMENT, run_program

TWENTY_CALLS = """
    import os
    from langchain_openai import ChatOpenAI
    model = ChatOpenAI(model="gpt-4o", base_url=os.environ["PROVIDER"] + "/v1", api_key="x")
    stops = set()
    for _ in range(20):
        try:
            model.invoke("hi")
        except RuntimeError as error:
            stops.add(type(error).__name__)
    print(*stops)
"""


@pytest.fixture
def rules(tmp_path):
    def write(text):
        (tmp_path / "budget.yaml").write_text(text)
        return str(tmp_path / "budget.yaml")

    return write


@pytest.mark.parametrize("launcher", [(), (OPENTELEMETRY_INSTRUMENT,)])
def test_the_variable_alone_guards(provider, rules, launcher):
    env = {
        "PROVIDER": provider.url,
        "SPENDFUSE_RULES": rules("rules: [{name: cap, per: process, limit: {usd: 0.10}}]"),
        "OTEL_TRACES_EXPORTER": "mistyped",
        "OTEL_METRICS_EXPORTER": "none",
        "OTEL_LOGS_EXPORTER": "none",
    }
    assert run_program(TWENTY_CALLS, env, launcher=launcher).stdout == "BudgetExceeded\n"
    assert 0.075 <= provider.bill_usd <= 0.10


def test_with_no_variable_spans_still_carry_cost(provider):
    env = {"PROVIDER": provider.url, "OTEL_TRACES_EXPORTER": "console"}
    env |= {"OTEL_METRICS_EXPORTER": "none", "OTEL_LOGS_EXPORTER": "none"}
    result = run_program(TWENTY_CALLS, env, launcher=(OPENTELEMETRY_INSTRUMENT,))
    assert result.stdout.count('"gen_ai.usage.cost": 0.0150025') == 20


def test_a_mistake_is_printed_once_with_its_line_and_nothing_is_sent(provider, rules):
    path = rules("rules:\n  - name: cap\n    per: run\n    limt: {usd: 1}\n")
    result = run_program(TWENTY_CALLS, {"PROVIDER": provider.url, "SPENDFUSE_RULES": path})
    assert result.stdout == "ConfigurationError\n"
    assert result.stderr.count(f"{path}:4") == 1
    assert not provider.requests


@pytest.mark.parametrize(
    ("text", "env", "says"),
    [
        ("rules: [{name: t, per: tenant, limit: {usd: 1}}]", {}, "spendfuse run --rules"),
        ("rules: []", {"SPENDFUSE_URL": "http://127.0.0.1:1"}, "both set"),
        (None, {"SPENDFUSE_RULES": "/no/such/file.yaml"}, "/no/such/file.yaml"),
    ],
)
async def test_what_cant_be_guarded_is_refused(guarded, provider, text, env, says):
    guarded(text, env)
    with pytest.raises(ConfigurationError, match=says):
        list(provider.chat().stream("hi"))
    with pytest.raises(ConfigurationError):
        await provider.chat().ainvoke("hi")
    with pytest.raises(ConfigurationError):
        provider.embeddings().embed_query("hi")
    assert not provider.requests


def test_a_program_without_langchain_loads_nothing(rules):
    source = (
        "import sys; print(*sorted(m for m in sys.modules if m.startswith(('spendf', 'wrapt'))))"
    )
    result = run_program(source, {"SPENDFUSE_RULES": rules("rules: []")})
    assert result.stdout == "spendfuse spendfuse.tripwire\n"


def test_a_missing_hook_is_said_and_nothing_is_sent(rules):
    source = f"""
        import os
        from langchain_core.language_models import BaseChatModel, FakeListChatModel
        del BaseChatModel._agenerate
        os.environ["SPENDFUSE_RULES"] = {rules("rules: [{name: a, per: run, limit: {calls: 9}}]")!r}
        import spendfuse
        spendfuse.SpendfuseInstrumentor().instrument()
        FakeListChatModel(responses=["unguarded"]).invoke("hi")
    """
    result = run_program(source)
    assert "BaseChatModel._agenerate is missing from this version" in result.stderr
    assert "ConfigurationError" in result.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "first_import",
    [
        "langchain_core.embeddings",
        "langchain_core.retrievers",
        "langchain_core.callbacks.manager",
        "langchain_core.language_models.llms",
        "langchain_core.exceptions",
        "langchain_core.tools",
        "langgraph.graph",
        "langchain.agents",
    ],
)
def test_hooks_install_whatever_is_imported_first(rules, first_import):
    source = f"""
        import {first_import}
        from spendfuse.langchain.hooks import check_hooks
        print([problem for _, _, problem in check_hooks() if problem])
    """
    result = run_program(source, {"SPENDFUSE_RULES": rules("timezone: Asia/Tokyo")})
    assert (result.stdout, result.stderr) == ("[]\n", "")
