"""Real LangChain programs, with and without each kind of waste. Run as a script, under Spendfuse.

Each program's calls carry its name as their tenant. The provider's bill for each is printed.
"""

import json
import operator
import sys
from contextlib import suppress
from itertools import count
from typing import Annotated

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.output_parsers import JsonOutputParser
from langchain_core.runnables import RunnableLambda, RunnableParallel
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt

import spendfuse
from tests.support.provider import Provider, Reply, prose

PROGRAMS = {}
_numbers = count()


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def fresh(tokens):
    """Text of this many tokens that differs from all other text at both ends."""
    number = next(_numbers)
    word = "".join(chr(97 + number // 26**place % 26) for place in range(3))
    return f"{word} {prose(tokens - 2, number % 30)} {word}"


def old_conversation():
    turns = [(HumanMessage(fresh(150)), AIMessage(fresh(200))) for _ in range(4)]
    return [*sum(turns, ()), HumanMessage(fresh(20))]


def line_of(*nodes, state=MessagesState, **options):
    graph = StateGraph(state)
    for name, node in nodes:
        graph.add_node(name, node, **options)
    for before, (after, _) in zip([START, *dict(nodes)], nodes, strict=False):
        graph.add_edge(before, after)
    return graph.compile(checkpointer=InMemorySaver())


def thread():
    return {"configurable": {"thread_id": f"thread-{next(_numbers)}"}}


@program
def twenty_turns(provider, llm):
    provider.always(lambda _: Reply(text=fresh(200)))
    system = SystemMessage(prose(400))
    chat = line_of(("chat", lambda state: {"messages": llm.invoke([system, *state["messages"]])}))
    config = thread()
    for _ in range(20):
        chat.invoke({"messages": [HumanMessage(fresh(150))]}, config)


@program
def streamed_turns(provider, llm):
    history = []
    for _ in range(10):
        history.append(HumanMessage(fresh(150)))
        history.append(AIMessage("".join(chunk.text for chunk in llm.stream(history))))


@program
def turns_with_documents_in_the_question(provider, llm):
    history = []
    for _ in range(10):
        question = fresh(100)
        reply = llm.invoke([*history, HumanMessage(f"{fresh(300)}\n{question}")])
        history += [HumanMessage(question), reply]


@program
def buffer_memory(provider, llm):
    history = ""
    for _ in range(12):
        question = fresh(150)
        reply = llm.invoke(f"You are helpful.\n{history}Human: {question}\nAI:")
        history += f"Human: {question}\nAI: {reply.text}\n"


@program
def separate_questions(provider, llm):
    for _ in range(20):
        llm.invoke([SystemMessage(prose(400)), HumanMessage(fresh(150))])


@program
def few_shot_examples(provider, llm):
    provider.always(Reply(text="positive"))
    examples = [m for _ in range(6) for m in (HumanMessage(fresh(100)), AIMessage("positive"))]
    for _ in range(10):
        llm.invoke([*examples, HumanMessage(fresh(50))])


def readers(llm, select):
    def reader(name):
        def read(state):
            llm.invoke([SystemMessage(f"You are the {name}."), *select(name, state["messages"])])

        return name, read

    graph = line_of(*map(reader, ("planner", "critic", "writer")))
    graph.invoke({"messages": old_conversation()}, thread())


@program
def three_nodes_read_the_history(provider, llm):
    readers(llm, lambda _, messages: messages)


@program
def one_node_reads_the_history(provider, llm):
    readers(llm, lambda name, messages: messages if name == "planner" else messages[-1:])


class Fan(MessagesState):
    answers: Annotated[list, operator.add]


def fan_out(llm, prompt_for):
    graph = StateGraph(Fan)
    graph.add_node("worker", lambda job: {"answers": [llm.invoke(job["messages"]).text]})
    graph.add_conditional_edges(
        START, lambda state: [Send("worker", {"messages": prompt_for(state)}) for _ in range(4)]
    )
    graph.compile().invoke({"messages": old_conversation()})


@program
def branches_carry_the_history(provider, llm):
    fan_out(llm, lambda state: [*state["messages"], HumanMessage(fresh(20))])


@program
def branches_carry_their_own_work(provider, llm):
    fan_out(llm, lambda _: [HumanMessage(fresh(800))])


def parsed(llm):
    return (llm | JsonOutputParser()).with_retry(wait_exponential_jitter=False)


@program
def parser_rejects_two_replies(provider, llm):
    provider.script(Reply(tokens=300), Reply(tokens=300), Reply(text='{"ok": true}'))
    parsed(llm).invoke(fresh(100))


@program
def parser_accepts_the_first_reply(provider, llm):
    provider.always(Reply(text='{"ok": true}'))
    for _ in range(3):
        parsed(llm).invoke("the same question")


@program
def free_errors_are_retried(provider, llm):
    provider.script(Reply(status=429), Reply(status=500), Reply(text='{"ok": true}'))
    parsed(llm).invoke(fresh(100))


@program
def node_is_retried(provider, llm):
    provider.script(Reply(tokens=300), Reply(text="{}"))
    policy = RetryPolicy(initial_interval=0, jitter=False, retry_on=ValueError)
    node = ("extract", lambda state: json.loads(llm.invoke(state["messages"]).text))
    line_of(node, retry_policy=policy).invoke({"messages": [fresh(100)]}, thread())


@program
def stream_breaks_off(provider, llm):
    provider.script(Reply(tokens=300, drop=True))
    with suppress(Exception):
        list(llm.stream(fresh(100)))


@program
def sdk_retries_a_dropped_request(provider, _):
    provider.script(Reply(tokens=200, drop=True))
    provider.chat(max_retries=1).invoke(fresh(100))


@program
def same_question_is_sampled(provider, llm):
    RunnableParallel(a=llm, b=llm, c=llm).invoke(fresh(100), {"max_concurrency": 1})


def approve(*nodes):
    graph, config = line_of(*nodes), thread()
    for _ in range(2):
        graph.invoke({"messages": ["write it"]}, config)
        graph.invoke(Command(resume="yes"), config)


@program
def call_before_interrupt(provider, llm):
    def draft(_):
        llm.invoke(fresh(100))
        interrupt("send it?")
        llm.invoke(fresh(10))

    approve(("draft", draft))


@program
def call_after_interrupt(provider, llm):
    def send(_):
        interrupt("send it?")
        llm.invoke("the same question")

    approve(("draft", lambda _: {"messages": llm.invoke("the same question")}), ("send", send))


@program
def task_before_interrupt(provider, llm):
    def write_draft(_):
        return llm.invoke("the same question").text

    def draft(state):
        task(write_draft)(state).result()
        interrupt("send it?")

    approve(("draft", draft))


def ask_the_handbook(llm, prompt):
    for _ in range(6):
        llm.invoke(prompt())


@program
def long_system_prompt(provider, llm):
    system = SystemMessage(fresh(3_000))
    ask_the_handbook(llm, lambda: [system, HumanMessage(fresh(30))])


@program
def long_template(provider, llm):
    handbook = fresh(3_000)
    ask_the_handbook(llm, lambda: f"{handbook}\nQuestion: {fresh(30)}")


@program
def long_system_prompt_cached(provider, llm):
    provider.script(Reply(tokens=50))
    provider.always(Reply(tokens=50, cache_read_tokens=2_944))
    long_system_prompt(provider, llm)


@program
def long_prompts_that_differ(provider, llm):
    ask_the_handbook(llm, lambda: [SystemMessage(fresh(3_000)), HumanMessage("Sum it up.")])


@tool
def search(query: str) -> str:
    """Search the web."""
    return "nothing found"


def run_agent(provider, llm, queries):
    provider.script(*(Reply(tool_calls=[("search", {"query": query})]) for query in queries))
    create_agent(llm, [search]).invoke({"messages": [fresh(30)]})


@program
def agent_repeats_a_tool_call(provider, llm):
    run_agent(provider, llm, ["socks"] * 6)


@program
def agent_gets_on(provider, llm):
    run_agent(provider, llm, ["socks", "shoes", "hats", "gloves", "coats", "scarves"])


def revise(llm, rounds):
    graph = StateGraph(Fan)
    graph.add_node("revise", lambda _: {"answers": [llm.invoke(fresh(50)).text]})
    graph.add_edge(START, "revise")
    graph.add_conditional_edges("revise", lambda s: "revise" if len(s["answers"]) < rounds else END)
    graph.compile().invoke({"messages": []})


@program
def graph_cycles(provider, llm):
    revise(llm, 10)


@program
def graph_revises_twice(provider, llm):
    revise(llm, 3)


def serve(llm, calls_by_run):
    handler = RunnableLambda(lambda calls: [llm.invoke(fresh(100)) for _ in range(calls)])
    for calls in calls_by_run:
        handler.invoke(calls)


@program
def one_run_in_twenty_is_dear(provider, llm):
    serve(llm, [1] * 10 + [25] + [1] * 9)


@program
def runs_vary_a_little(provider, llm):
    serve(llm, [1, 2, 3, 1] * 5)


def main(names):
    bills = {}
    for name in names or PROGRAMS:
        with Provider() as provider, spendfuse.labels(tenant=name):
            provider.always(lambda _: Reply(text=fresh(200)))
            PROGRAMS[name](provider, provider.chat())
            bills[name] = {
                "nano_usd": [provider.cost_nano_usd(request) for request in provider.requests],
                "input_tokens": provider.input_tokens,
            }
    print(json.dumps(bills))


if __name__ == "__main__":
    main(sys.argv[1:])
