"""Real LangChain programs send their calls to a real collector, and the audit reads its ledger."""

import json
import subprocess
import sys
import textwrap
from decimal import Decimal

import pytest

from spendfuse.rules.loader import parse_rules
from tests.support.collector import ThreadCollector
from tests.support.programs import program_environment

FOUND = {
    "twenty_turns": {"resent_history"},
    "streamed_turns": {"resent_history"},
    "turns_with_documents_in_the_question": {"resent_history"},
    "buffer_memory": {"resent_history"},
    "separate_questions": set(),
    "few_shot_examples": set(),
    "three_nodes_read_the_history": {"shared_history"},
    "branches_carry_the_history": {"shared_history"},
    "one_node_reads_the_history": set(),
    "branches_carry_their_own_work": set(),
    "parser_rejects_two_replies": {"retries"},
    "node_is_retried": {"retries"},
    "stream_breaks_off": {"retries"},
    "sdk_retries_a_dropped_request": {"retries"},
    "parser_accepts_the_first_reply": set(),
    "free_errors_are_retried": set(),
    "same_question_is_sampled": set(),
    "call_before_interrupt": {"repeated_on_resume"},
    "call_after_interrupt": set(),
    "task_before_interrupt": set(),
    "long_system_prompt": {"uncached_prefix"},
    "long_template": {"uncached_prefix"},
    "long_system_prompt_cached": set(),
    "long_prompts_that_differ": set(),
    "agent_repeats_a_tool_call": {"loops"},
    "graph_cycles": {"loops"},
    "agent_gets_on": set(),
    "graph_revises_twice": set(),
    "one_run_in_twenty_is_dear": {"outliers"},
    "runs_vary_a_little": set(),
}


class Audited:
    def __init__(self, collector, *programs):
        self.collector = collector
        faults = collector.home / "faults.txt"
        env = collector.env | {
            "SPENDFUSE_HOME": str(collector.home / "program"),
            "SPENDFUSE_FAULT_FILE": str(faults),
            "OTEL_SERVICE_NAME": "shop",
        }
        command = [sys.executable, "-m", "tests.support.wasteful_programs", *programs]
        done = subprocess.run(command, env=program_environment(env), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert not faults.exists(), faults.read_text()
        self.bills = json.loads(done.stdout)

    def report(self, **params):
        return self.collector.read.get("/v1/audit", params=params).raise_for_status().json()

    def finding(self, program):
        [finding] = self.report(tenant=program)["findings"]
        return finding

    def billed(self, program, calls=slice(None)):
        return Decimal(sum(self.bills[program]["nano_usd"][calls])).scaleb(-9)


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    with ThreadCollector(tmp_path_factory.mktemp("collector"), "") as collector:
        yield Audited(collector)


def rules_file(*findings):
    return "rules:\n" + "\n".join(textwrap.indent(finding["rule"], "  ") for finding in findings)


@pytest.mark.parametrize("program", FOUND)
def test_each_kind_is_found_where_it_is_and_nowhere_else(audited, program):
    report = audited.report(tenant=program)

    assert report["calls"] > 0 == report["unshaped_calls"]
    assert {finding["kind"] for finding in report["findings"]} == FOUND[program]
    assert audited.bills.keys() == FOUND.keys()


def test_twenty_turns_resend_most_of_their_input(audited):
    finding = audited.finding("twenty_turns")

    assert audited.bills["twenty_turns"]["input_tokens"] == 77_500
    assert 63_000 <= finding["tokens"] <= 75_000
    assert (finding["service"], finding["stage"]) == ("shop", "chat")
    assert "of 77,500 input tokens (86%)" in finding["evidence"]
    assert "fastest in session thread-" in finding["evidence"]


@pytest.mark.parametrize(
    "rule",
    [
        None,
        pytest.param(
            "- {name: history, per: call, limit: {input_tokens: 2000}, action: trim}",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["the audit's own rule", "2,000 tokens a call"],
)
def test_trimming_saves_what_the_audit_predicts(audited, start_collector, rule):
    finding = audited.finding("twenty_turns")
    collector = start_collector(rules_file({"rule": rule} if rule else finding))
    trimmed = Audited(collector, "twenty_turns")

    saved = audited.billed("twenty_turns") - trimmed.billed("twenty_turns")
    assert abs(Decimal(finding["saving_usd"]) - saved) < saved / 10
    assert trimmed.bills["twenty_turns"]["input_tokens"] < 37_000
    assert trimmed.report()["findings"] == []


@pytest.mark.parametrize(
    ("program", "calls"),
    [
        ("parser_rejects_two_replies", slice(2)),
        ("node_is_retried", slice(1)),
        ("call_before_interrupt", slice(1, None, 3)),
        ("agent_repeats_a_tool_call", slice(3, None)),
        ("graph_cycles", slice(4, None)),
        ("one_run_in_twenty_is_dear", slice(10, 35)),
    ],
)
def test_a_finding_costs_what_the_provider_billed_for_its_calls(audited, program, calls):
    assert Decimal(audited.finding(program)["usd"]) == audited.billed(program, calls)


@pytest.mark.parametrize(
    ("program", "tokens"),
    [
        ("three_nodes_read_the_history", 2 * 1_420),
        ("branches_carry_the_history", 3 * 1_420),
        ("buffer_memory", 66 * 354),
        ("long_system_prompt", 5 * 3_000),
    ],
)
def test_a_finding_counts_the_tokens_that_were_sent_again(audited, program, tokens):
    finding = audited.finding(program)

    assert finding["tokens"] == pytest.approx(tokens, rel=0.03)
    assert float(finding["usd"]) == pytest.approx(tokens * 2.5e-6, rel=0.03)


def test_caching_a_prefix_saves_what_the_audit_predicts(audited):
    predicted = float(audited.finding("long_system_prompt")["saving_usd"])
    assert predicted == pytest.approx(5 * 2_944 * 1.25e-6, rel=0.05)


def test_findings_are_ranked_by_dollars_and_each_has_a_fix_that_parses(audited):
    findings = audited.report()["findings"]
    dollars = [Decimal(finding["usd"]) for finding in findings]

    assert {finding["kind"] for finding in findings} == set().union(*FOUND.values())
    assert dollars == sorted(dollars, reverse=True)
    for finding in findings:
        assert 0 < Decimal(finding["saving_usd"]) <= Decimal(finding["usd"])
        assert finding["run_ids"]
        if finding["code"]:
            compile(finding["code"], "fix", "exec")
    with_rules = [finding for finding in findings if not finding["code"]]
    assert len(parse_rules(rules_file(*with_rules), "audit").rules) == len(with_rules)
