"""An agent that would search for ever. When the money runs low it is told to wrap up, so the
user gets an answer instead of an exception.

    python examples/wrap_up_agent.py
"""

import textwrap
from decimal import Decimal

import wordy_provider
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool

import spendfuse

# Enough for one more search and then the answer. Each of them sends the whole history again.
RESERVE_USD = Decimal("0.04")


@tool
def search(query: str) -> str:
    """Search the web."""
    return f"Results for {query}: " + "this page has a few facts and links to many more. " * 40


@wrap_model_call
def wrap_up_in_time(request, handler):
    # remaining() sees the rules as well as each Budget, and has no "usd" if nothing limits that.
    if spendfuse.remaining().get("usd", RESERVE_USD) < RESERVE_USD:
        hurry = HumanMessage("Stop searching. Answer with what you have, and say what is missing.")
        request = request.override(messages=[*request.messages, hurry], tool_choice="none")
    return handler(request)


def research(llm: BaseChatModel, question: str) -> tuple[str, spendfuse.Report]:
    agent = create_agent(llm, [search], middleware=[wrap_up_in_time])
    with spendfuse.Budget(usd=0.10, name="research") as budget:
        state = agent.invoke({"messages": [HumanMessage(question)]})
    return state["messages"][-1].text, budget.report()


def main():
    answer, report = research(wordy_provider.chat_model(), "Who makes the best walking shoes?")
    print(textwrap.shorten(answer, 88))
    print(f"{report.calls - 1} searches and the answer cost ${report.usd:.4f} of $0.10.")


if __name__ == "__main__":
    main()
