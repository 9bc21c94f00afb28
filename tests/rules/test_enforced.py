"""Rules that load with a note do, in a real program, what the note says."""

import pytest

import spendfuse
from tests.support.provider import Reply


def test_an_undeclared_label_comes_from_metadata_or_from_labels(guarded, provider):
    guarded("rules: [{name: a, per: process, match: {trial: True}, limit: {calls: 0}}]")
    model = provider.chat()
    model.invoke("hello", {"metadata": {"trial": False}})
    with pytest.raises(spendfuse.BudgetExceeded):
        model.invoke("hello", {"metadata": {"trial": True}})
    with spendfuse.labels(trial=True), pytest.raises(spendfuse.BudgetExceeded):
        model.invoke("hello")
    assert len(provider.requests) == 1


def test_the_seconds_of_a_trim_rule_stop_a_call(guarded, provider):
    guarded("rules: [{name: a, per: call, action: trim, limit: {messages: 9, seconds: 0.2}}]")
    provider.always(Reply(stall_after_chunks=1))
    with pytest.raises(spendfuse.BudgetExceeded) as stop:
        list(provider.chat().stream("hello"))
    assert stop.value.cause == "deadline"
