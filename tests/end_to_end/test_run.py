"""`spendfuse run`, as a user types it."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.collector import SPENDFUSE, wait_until
from tests.support.puppet import Puppet

RUN = (*SPENDFUSE, "run")
CAPPED_RUN = "rules: [{name: request, per: run, limit: {usd: 0.10}}]\n"


@pytest.fixture
def rules(tmp_path):
    def write(text, name="budget.yaml"):
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write


def spendfuse(*arguments):
    return subprocess.check_output([*SPENDFUSE, *arguments], text=True, timeout=90)


def test_twenty_calls_stop_at_the_cap_and_the_report_equals_the_bill(
    launch, rules, provider, slack
):
    receivers = f"receivers: {{ops: {{slack: {{webhook_url: '{slack.webhook_url}'}}}}}}"
    arguments = ("--rules", rules(CAPPED_RUN + receivers), "--", "python", "twenty_calls.py")

    # Neither `python` nor `opentelemetry-instrument` is on this PATH.
    run = launch(*RUN, *arguments, provider.url, env={"PATH": "/nowhere"})

    printed, summary = run.communicate(timeout=90)
    assert (run.returncode, printed) == (3, "BudgetExceeded after 6\n"), summary
    assert Decimal("0.09") <= provider.bill_usd <= Decimal("0.10")
    [report] = json.loads(spendfuse("report", "--json"))["rows"]
    assert (Decimal(report["usd"]), report["calls"]) == (provider.bill_usd, len(provider.requests))
    assert summary.startswith("\nSpendfuse: spent $0."), "nothing else is printed before it"
    for row in ("gpt-4o", "research", "acme"):
        assert re.search(rf"{row} +{report['calls']} .* \$0\.\d+", summary)
    assert re.search(r"request +(refused|cut) 1 call of acme", summary)
    assert "request" in slack.messages[0].text


def test_a_mistake_in_the_rules_names_its_line_and_nothing_is_started(launch, rules):
    path = rules("rules:\n  - name: a\n    per: run\n    limt: {usd: 1}\n")

    run = launch(*RUN, "--rules", path, "--", "python", "-c", "print('started')")

    printed, said = run.communicate(timeout=90)
    assert (run.returncode, printed) == (1, "")
    assert said.startswith(f"{path}:4: unknown key `limt`")


@pytest.mark.parametrize(
    ("command", "said"),
    [("no-such-thing", "no such command"), ("twenty_calls.py", "-- python twenty_calls.py")],
)
def test_a_command_that_cannot_start_says_why(launch, command, said):
    run = launch(*RUN, command)
    assert said in run.communicate(timeout=90)[1]
    assert run.returncode == 127


def test_a_python_without_spendfuse_is_refused(launch, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    run = launch(*RUN, tmp_path / "bare/bin/python", "twenty_calls.py")
    assert "would run unguarded" in run.communicate(timeout=90)[1]


@pytest.mark.slow
@pytest.mark.parametrize(("trap", "status"), [("trap 'exit 9' TERM", 9), ("", 143)])
def test_input_signals_and_the_status_pass_through(launch, trap, status):
    script = f'{trap}\nread line; echo "got $line"; while :; do sleep 0.05; done'
    run = launch(*RUN, "sh", "-c", script)
    print("this", file=run.stdin, flush=True)
    assert run.stdout.readline() == "got this\n"

    run.terminate()

    assert run.communicate(timeout=90)[1].strip() == "Spendfuse: no LangChain model call was made."
    assert run.returncode == status


@pytest.mark.slow
def test_ctrl_c_at_a_terminal_reaches_the_command_once(launch):
    program = (
        "import signal, time\n"
        "heard = []\n"
        "signal.signal(signal.SIGINT, lambda *_: heard.append(1))\n"
        "print('ready', flush=True)\n"
        "while not heard: time.sleep(0.001)\n"
        "time.sleep(0.5)\n"
        "print(len(heard))\n"
    )
    take_terminal = (
        "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); "
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    keyboard, terminal = pty.openpty()
    run = launch(sys.executable, "-c", take_terminal, *RUN, "python", "-c", program, stdin=terminal)
    assert run.stdout.readline() == "ready\n"

    os.write(keyboard, b"\x03")

    assert (run.communicate(timeout=90)[0], run.returncode) == ("1\n", 0)
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.slow
def test_runs_at_once_keep_their_own_rules_and_hear_a_kill_from_another_terminal(
    rules, provider, capfd
):
    def run_under(name, calls):
        text = f"rules: [{{name: {name}, per: tenant, limit: {{calls: {calls}}}}}]"
        return Puppet(provider.url, {}, (*RUN, "--rules", rules(text, f"{name}.yaml"), "--"))

    with run_under("tight", 1) as tight, run_under("roomy", 100) as roomy:
        assert [tight.ask("invoke", "acme") for _ in range(2)] == ["ok", "exhausted"]
        assert [roomy.ask("invoke", "globex") for _ in range(3)] == ["ok"] * 3
        wait_until(lambda: json.loads(spendfuse("report", "--json"))["rows"][0]["calls"] == 4)

        assert "of 2 live processes" in spendfuse("kill", "tenant=globex", "--reason", "test")

        wait_until(lambda: tight.kills and roomy.kills)
        assert roomy.ask("invoke", "globex") == "killed"
        assert "Resumed tenant=globex" in spendfuse("resume", "tenant=globex")
        wait_until(lambda: roomy.ask("invoke", "globex") == "ok")
    summaries = capfd.readouterr().err
    assert sorted(re.findall(r"on (\d+) model call", summaries)) == ["1", "4"]
    assert "kill switch" in summaries


@pytest.mark.slow
def test_the_next_run_delivers_what_a_crashed_one_left_but_does_not_count_it_as_its_own(
    launch, provider
):
    crashed = launch(*RUN, "python", "hosted_signals.py", env={"PROVIDER_URL": provider.url})
    assert crashed.stdout.readline() == "ok\n"
    crashed.kill()  # the collector alone
    print(file=crashed.stdin, flush=True)
    assert crashed.stdout.readline() == "ok\n"
    os.killpg(crashed.pid, signal.SIGKILL)
    crashed.communicate()

    summary = launch(*RUN, "true").communicate(timeout=90)[1]

    assert "no LangChain model call" in summary
    assert Decimal(json.loads(spendfuse("report", "--json"))["rows"][0]["usd"]) == provider.bill_usd
    assert len(provider.requests) == 2


@pytest.mark.slow
def test_with_the_standard_variables_spans_and_costs_reach_a_stock_endpoint(
    launch, rules, provider
):
    spans = []

    class Endpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                    spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as endpoint:
        threading.Thread(target=endpoint.serve_forever, daemon=True).start()
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{endpoint.server_port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        }
        arguments = ("--rules", rules(CAPPED_RUN), "python", "twenty_calls.py", provider.url)
        launch(*RUN, *arguments, env=env).communicate(timeout=90)
        endpoint.shutdown()

    costs = [
        a.value.double_value for s in spans for a in s.attributes if a.key == "gen_ai.usage.cost"
    ]
    assert sum(costs) == pytest.approx(float(provider.bill_usd)) and provider.bill_usd
    assert len({span.trace_id for span in spans}) == 1
