from decimal import Decimal

import pytest

import spendfuse
from tests.support.provider import VENDORS, Reply


@pytest.fixture(autouse=True)
def spans(guarded, provider):
    provider.always(Reply(tokens=200))
    return guarded()


def test_each_stage_of_an_affordable_question_is_reported_as_billed(example, provider):
    result = example("staged_retrieval").ask(provider.chat(), "How long does shipping take?")

    assert result.answer
    assert {name: int(stage.usd * 10**9) for name, stage in result.report.stages.items()} == dict(
        zip(["rewrite", "answer"], map(provider.cost_nano_usd, provider.requests), strict=True)
    )


def test_the_documents_are_returned_when_the_answer_is_too_dear(example, provider):
    result = example("staged_retrieval").ask(provider.chat(), "What does the warranty cover?")

    assert (result.answer, [document.id for document in result.documents]) == (None, ["warranty"])
    assert len(provider.requests) == 1
    assert result.report.usd == provider.bill_usd


def test_a_stage_that_runs_away_leaves_the_next_its_money(example, provider):
    provider.script(Reply(endless=True))

    result = example("staged_retrieval").ask(provider.chat(), "How long does shipping take?")

    assert result.answer
    assert provider.cost_nano_usd(provider.requests[0]) <= 4_000_000
    assert provider.bill_usd <= Decimal("0.02")


def turns_until_refused(chat):
    for turn in range(100):
        try:
            chat.say("Tell me more.")
        except spendfuse.BudgetExceeded:
            return turn
    pytest.fail("the conversation was never stopped")


@pytest.mark.parametrize("vendor", VENDORS[:2])
def test_summaries_come_out_of_the_conversations_budget(example, provider, vendor):
    chat = example("summarising_chat").Chat(provider.chat(vendor), Decimal("0.15"))

    turns_until_refused(chat)

    summaries = [request for request in provider.requests if "Summarise" in str(request.body)]
    report = chat.budget.report()
    assert report.stages["summary"].calls == len(summaries) >= 2
    assert Decimal("0.13") < report.usd == provider.bill_usd <= Decimal("0.15")
    assert summaries[-1].input_tokens < summaries[0].input_tokens


def test_summaries_make_the_same_budget_last_longer(example, provider, monkeypatch):
    module = example("summarising_chat")
    with_summaries = turns_until_refused(module.Chat(provider.chat(), Decimal("0.15")))
    monkeypatch.setattr(module.Chat, "summarise", lambda chat: None)

    assert with_summaries > turns_until_refused(module.Chat(provider.chat(), Decimal("0.15")))


def test_an_agent_that_would_search_for_ever_answers_within_its_budget(example, provider):
    def model(request):
        if request.body.get("tool_choice") == "none":
            return Reply(text="Here is what I found.", tokens=300)
        return Reply(tool_calls=[("search", {"query": f"lead {request.number}"})])

    provider.always(model)

    answer, report = example("wrap_up_agent").research(provider.chat(), "Which shoes?")

    assert answer == "Here is what I found."
    assert Decimal("0.06") < report.usd == provider.bill_usd <= Decimal("0.10")
    assert report.refused == 0


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("staged_retrieval", ["This is a scripted reply", "Please read: warranty"]),
        ("summarising_chat", ["of $0.15 spent", "\nsummary "]),
        ("wrap_up_agent", ["This is a scripted reply", "searches and the answer cost $0.0"]),
    ],
)
def test_it_runs_without_a_key(example, capsys, name, printed):
    example(name).main()

    output = capsys.readouterr().out
    assert [text for text in printed if text not in output] == []
