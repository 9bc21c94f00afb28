import re

import pytest
from click.testing import CliRunner

from spendfuse_collector.cli import try_rules

TENANT_DAILY = "{name: daily, per: tenant, window: day, limit: {usd: 0.50}}"
PRICES = "prices: {big: {input: 10, output: 100}, small: {input: 1, output: 10}}"


@pytest.fixture
def try_them(tmp_path):
    def run(rules, calls, expect, more=""):
        (tmp_path / "budget.yaml").write_text(
            f"timezone: Europe/Berlin\nlabels: {{plan: plan}}\n{PRICES}\nrules: [{rules}]\n"
        )
        (path := tmp_path / "budget.test.yaml").write_text(
            "rules: budget.yaml\ntests:\n  - name: it works\n    labels: {tenant: acme}\n"
            f"    calls: [{calls}]\n    expect: [{expect}]\n    {more}\n"
        )
        return CliRunner().invoke(try_rules.command, [str(path)], catch_exceptions=False)

    return run


SCENARIOS = {
    "tenants have their own accounts": (
        TENANT_DAILY,
        "{usd: 0.20, times: 4}, {usd: 0.20, labels: {tenant: other}}",
        "{call: 2, alert: daily, at: 80%}, {call: 3-4, refused: daily, cause: exhausted}",
    ),
    "a refusal at 95% exhausts the account, once": (
        TENANT_DAILY,
        "{usd: 0.48}, {usd: 0.10, times: 2}",
        "{call: 1, alert: daily, at: 80%}, {call: 2, alert: daily, at: 100%},"
        "{call: 2-3, refused: daily}",
    ),
    "a tenant that changes plan keeps what it has spent": (
        "{name: a, per: tenant, limit: {usd: 1}, alert: {at: []},"
        " overrides: [{match: {plan: paid}, limit: {usd: 2}}]}",
        "{usd: 1, times: 2}, {usd: 1, times: 2, labels: {plan: paid}}",
        "{call: 2, refused: a}, {call: 4, refused: a}",
    ),
    "an alert rule stops nothing": (
        "{name: a, action: alert, limit: {usd: 1}, alert: {at: [50%, 100%, 200%]}}",
        "{usd: 1, times: 3}",
        "{call: 1, alert: a, at: 100%}, {call: 2, alert: a, at: 200%}",
    ),
    "a kill lasts until the window ends": (
        "{name: a, per: tenant, window: hour, action: kill, limit: {calls: 1}, alert: {at: []}}",
        "{usd: 0, times: 2}, {usd: 0, labels: {tenant: '*'}}, {usd: 0, labels: {tenant: b}},"
        "{usd: 0, after: 1h}",
        "{call: 1, kill: a}, {call: 2, refused: a, cause: killed}, {call: 3-5, kill: a}",
    ),
    "calls wait for the next window": (
        "{name: a, window: minute, action: wait, limit: {calls: 2}, alert: {at: []}}",
        "{usd: 0, times: 5}",
        "{call: 3, waited: a}, {call: 5, waited: a}",
    ),
    "but not beyond max_wait": (
        "{name: a, per: process, window: hour, action: wait, limit: {calls: 1}}",
        "{usd: 0, times: 2}, {usd: 0, after: 59m30s}",
        "{call: 2, refused: a}, {call: 3, waited: a}",
    ),
    "a reply is cut to the room that is left": (
        "{name: a, per: run, limit: {usd: 0.15}, alert: {at: 50%}}",
        "{run: r, model: big, input_tokens: 100, output_tokens: 1000, times: 3}",
        "{call: 1, alert: a, at: 50%}, {call: 2, cut: a}, {call: 3, refused: a}",
    ),
    "a downgraded call is charged at its stand-in's price": (
        "{name: d, per: session, limit: {usd: 0.1}, action: downgrade, to: {big: small}},"
        "{name: stop, per: session, limit: {usd: 0.13}}",
        "{labels: {session: s}, model: big, output_tokens: 1k, max_tokens: 1k, times: 5}",
        "{call: 2-5, downgraded: d}, {call: 5, refused: stop}",
    ),
    "a session is forgotten after 30 idle days": (
        "{name: a, per: session, limit: {calls: 1}}",
        "{usd: 0, labels: {session: s}, times: 2}, {usd: 0, labels: {session: s}, after: 31d}",
        "{call: 2, refused: a}",
    ),
    "a session rule without a session holds for the run": (
        "{name: a, per: session, limit: {calls: 1}}",
        "{usd: 0, times: 2}, {usd: 0, run: r, times: 2}",
        "{call: 4, refused: a}",
    ),
    "sizes": (
        "{name: t, per: call, action: trim, limit: {messages: 10, output_tokens: 500}},"
        "{name: b, per: call, limit: {input_tokens: 1000}}",
        "{model: big, input_tokens: 2k, messages: 20, output_tokens: 1k},"
        "{model: big, input_tokens: 2k, output_tokens: 1}",
        "{call: 1, trimmed: t}, {call: 2, refused: b, cause: too_large}",
    ),
    "a loop latches its run": (
        "{name: a, per: run, limit: {tool_repeats: 2, node_visits: 1, branches: 1}}",
        "{run: r, tool: search, times: 3}, {run: r, usd: 0}, {run: s, visit: n, times: 2},"
        "{run: t, usd: 0, branch: true, times: 2}",
        "{call: 3-4, refused: a, cause: loop}, {call: 6, refused: a}, {call: 8, refused: a}",
    ),
    "a deadline cuts the call in flight": (
        "{name: a, per: run, limit: {seconds: 90s}}",
        "{run: r, model: big, output_tokens: 100, seconds: 1m, times: 3}",
        "{call: 2, cut: a, cause: deadline}, {call: 3, refused: a, cause: deadline}",
    ),
    "a model without a price": (
        TENANT_DAILY,
        "{model: gpt-4o, output_tokens: 10}, {model: mystery, output_tokens: 10}",
        "{call: 2, refused: daily, cause: unpriced}",
    ),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_rules_do_what_a_test_expects(try_them, scenario):
    result = try_them(*SCENARIOS[scenario])
    assert result.output == "ok    it works\n\n1 passed, 0 failed\n"
    assert result.exit_code == 0


def test_the_clock_starts_in_the_rules_time_zone(try_them):
    calls = "{usd: 0.30, times: 2}, {usd: 0.30, after: 1m}"
    result = try_them(TENANT_DAILY, calls, "{call: 2, refused: daily}", "start: 2027-03-27 23:59")
    assert result.exit_code == 0, result.output


def test_a_failure_shows_both_differences_in_lines_that_can_be_pasted(try_them):
    calls = "{usd: 0.20, times: 5}"
    result = try_them(TENANT_DAILY, calls, "{call: 1, refused: daily}")
    assert result.exit_code == 1
    missing, unexpected = result.output.split("happened, but wasn't expected")
    assert "budget.test.yaml:3" in missing
    assert "- {call: 1, refused: daily}" in missing
    assert "$0.40 of $0.50 spent" in unexpected
    lines = re.findall(r"- (\{.*?\})", unexpected)
    assert lines == [
        "{call: 2, alert: daily, at: 80%}",
        "{call: 3-5, refused: daily, cause: exhausted}",
    ]
    assert try_them(TENANT_DAILY, calls, ", ".join(lines)).exit_code == 0


def test_a_wrong_cause_fails(try_them):
    result = try_them(TENANT_DAILY, "{usd: 9}", "{call: 1, refused: daily, cause: loop}")
    assert result.exit_code == 1
    assert "cause: too_large" in result.output


@pytest.mark.parametrize(
    ("calls", "expect", "said"),
    [
        ("{usd: 1, labels: {tennant: a}}", "", ":5: unknown label `tennant`: did you mean"),
        ("{usd: 1, tenant: a}", "", ":5: unknown key `tenant`: a label goes under `labels`"),
        ("{output_tokens: 5}", "", ":5: a call needs `usd`, or a `model`"),
        ("{usd: 1, tool: x}", "", ":5: tool and usd can't be in one step"),
        ("{usd: 1, times: 1M}", "", "at most 100,000 calls"),
        ("", "", ":5: a test needs at least one call"),
        ("{usd: 1}", "{call: 1, refused: dayly}", ":6: unknown rule `dayly`: did you mean"),
        ("{usd: 1}", "{call: 2, refused: daily}", ":6: the last call is number 1"),
        ("{usd: 1}", "{call: 1, alert: daily}", ":6: `alert` and `at` go together"),
    ],
)
def test_a_mistake_in_a_test_has_its_line(try_them, calls, expect, said):
    result = try_them(TENANT_DAILY, calls, expect)
    assert result.exit_code == 1
    assert said in result.stderr


def test_a_rules_file_given_as_a_test_file_is_named_as_such(tmp_path):
    (path := tmp_path / "budget.yaml").write_text(f"rules: [{TENANT_DAILY}]")
    result = CliRunner().invoke(try_rules.command, [str(path)])
    assert result.exit_code == 1
    assert "is this a rules file?" in result.stderr
