"""A shop's support bot: a plain LangGraph agent that knows nothing of Spendfuse.

    spendfuse run --rules examples/budget.yaml -- python examples/support_bot.py

It answers five tickets. On one, a carrier's tracking log never ends, and the agent reads page
after page. A scripted provider on loopback plays the model, so this needs no key and costs
nothing. With --live it calls OpenAI with your OPENAI_API_KEY, and spends real money.
"""

import argparse
import textwrap
from typing import Any

import scripted_provider
from langchain_core.messages import SystemMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

TICKETS = [
    ("acme", "Where is my order 1042?"),
    ("globex", "Can I return shoes that I have worn once?"),
    ("initech", "Order 7731 never arrived. Where is it?"),
    ("acme", "Do you ship to Norway?"),
    ("initech", "Has order 2210 left your warehouse?"),
]
POLICIES = {
    "returns": "Unworn items can be returned within 30 days. Worn shoes can be exchanged once.",
    "shipping": "We ship to all of Europe. Delivery takes 3 to 5 working days.",
}
PARCELS = {
    "1042": "Out for delivery, due today by 18:00.",
    "2210": "Left the warehouse this morning, due on Thursday.",
}


@tool
def read_policy(topic: str) -> str:
    """Read the shop's policy on a topic: returns or shipping."""
    return POLICIES.get(topic, "There is no such policy.")


@tool
def track_parcel(order: str, page: int = 1) -> str:
    """Read one page of the carrier's tracking log for an order."""
    if order in PARCELS:
        return PARCELS[order]
    # The bug: for a lost parcel, the carrier always has one more page.
    scans = "\n".join(f"Scan {page}.{line}: in transit between depots." for line in range(1, 13))
    return f"{scans}\nThe log goes on: read page {page + 1}."


class Ticket(MessagesState):
    topic: str


def build_bot(**connection: Any):
    tools = [read_policy, track_parcel]
    sorter = ChatOpenAI(model="gpt-4o-mini", **connection)
    agent = ChatOpenAI(model="gpt-4o", **connection).bind_tools(tools)

    def triage(ticket: Ticket):
        ask = SystemMessage("Name this ticket's topic in one word: tracking, returns or shipping.")
        return {"topic": sorter.invoke([ask, *ticket["messages"]]).text}

    def answer(ticket: Ticket):
        ask = SystemMessage(
            f"You answer a shoe shop's tickets about {ticket['topic']}. Look the facts up, "
            "read logs to their end, and reply in one friendly sentence."
        )
        return {"messages": [agent.invoke([ask, *ticket["messages"]])]}

    graph = StateGraph(Ticket)
    graph.add_sequence([triage, answer])
    graph.add_node("tools", ToolNode(tools))
    graph.add_edge(START, "triage")
    graph.add_conditional_edges("answer", tools_condition)
    graph.add_edge("tools", "answer")
    return graph.compile(name="support_bot")


def main():
    parser = argparse.ArgumentParser(description="Answer five support tickets.")
    parser.add_argument("--live", action="store_true", help="call OpenAI, and spend real money")
    if parser.parse_args().live:
        bot = build_bot()
    else:
        bot = build_bot(base_url=scripted_provider.start(), api_key="not-needed")

    for tenant, question in TICKETS:
        print(f"{tenant:<8} {question}", flush=True)
        # LangGraph's own default would let the runaway go on for about 10,000 steps.
        config = {"metadata": {"tenant": tenant}, "recursion_limit": 150}
        try:
            reply = bot.invoke({"messages": [("user", question)]}, config)["messages"][-1].text
        except Exception as error:
            reply = f"Handed to a person. {type(error).__name__}: {error}"
        print(textwrap.indent(textwrap.fill(reply, 88), " " * 9), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
