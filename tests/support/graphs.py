"""Small LangGraph programs that several tests run."""

from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

QUESTION = {"messages": [("user", "hello")]}


def cycle(model, node=None):
    """One node that calls the model and then runs again, for ever."""
    graph = StateGraph(MessagesState)
    graph.add_node("think", node or _asking(model))
    graph.add_edge(START, "think")
    graph.add_edge("think", "think")
    return graph.compile()


def agent(model, ran=None, checkpointer=None):
    """Calls tools for as long as the model asks. Appends each tool run's argument to `ran`."""

    @tool
    def lookup(order: str) -> str:
        """Find an order."""
        if ran is not None:
            ran.append(order)
        return "not found"

    bound = model.bind_tools([lookup])
    graph = StateGraph(MessagesState)
    graph.add_node("agent", lambda state: {"messages": [bound.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([lookup], handle_tool_errors=True))
    graph.add_edge(START, "agent")
    graph.add_conditional_edges("agent", tools_condition)
    graph.add_edge("tools", "agent")
    return graph.compile(checkpointer=checkpointer)


def _asking(model):
    from langchain_core.runnables import RunnableLambda

    def think(_state):
        return {"messages": [model.invoke("go on")]}

    async def athink(_state):
        return {"messages": [await model.ainvoke("go on")]}

    return RunnableLambda(think, athink)
