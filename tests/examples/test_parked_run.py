from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace

import pytest

import spendfuse
from tests.support.programs import ROOT
from tests.support.provider import Reply

RULES = (ROOT / "examples" / "parked_run.yaml").read_text()
NOON = datetime(2027, 3, 1, 12, tzinfo=UTC)
JOB = {"configurable": {"thread_id": "job"}}


@pytest.fixture
def parked_run(example, guarded, time_machine):
    time_machine.move_to(NOON + timedelta(seconds=5), tick=False)
    guarded(RULES)
    return example("parked_run")


def test_the_job_goes_on_at_retry_at_and_pays_for_no_step_twice(parked_run, provider, time_machine):
    provider.always(Reply(tokens=200))
    graph = parked_run.build_graph(provider.chat())

    retry_at = parked_run.advance(graph, JOB, {"sections": []})

    assert retry_at == NOON + timedelta(minutes=1)
    assert graph.get_state(JOB).next == ("write",)
    assert parked_run.advance(graph, JOB) == retry_at  # too early
    assert len(provider.requests) == 2
    assert provider.bill_usd <= Decimal("0.005")

    time_machine.move_to(retry_at, tick=False)

    assert parked_run.advance(graph, JOB) is None
    asked = [request.body["messages"][0]["content"].split()[3] for request in provider.requests]
    assert asked == parked_run.HEADINGS
    assert len(graph.get_state(JOB).values["sections"]) == 4


def test_a_refusal_that_time_cannot_mend_is_raised(parked_run, provider):
    with spendfuse.Budget(calls=1), pytest.raises(spendfuse.BudgetExceeded):
        parked_run.advance(parked_run.build_graph(provider.chat()), JOB, {"sections": []})

    assert len(provider.requests) == 1


def test_it_runs_without_a_key(parked_run, time_machine, monkeypatch, capsys):
    clock = SimpleNamespace(time=parked_run.time.time, sleep=time_machine.shift)
    monkeypatch.setattr(parked_run, "time", clock)

    parked_run.main()

    steps = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert steps == ["wrote", "wrote", "parked:", "wrote", "wrote", "done:"]
