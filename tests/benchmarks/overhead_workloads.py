"""The LangChain work that the overhead benchmarks time. Each function returns one invocation."""

import asyncio
import inspect
import os
from functools import partial

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import tool

from tests.support.provider_clients import chat_model

QUESTION = "Where is my order, and when will it arrive?"
CONFIG = {"metadata": {"tenant": "acme"}}
CHUNKS = 500
TOOL_ROUNDS = 5
_USAGE = {"input_tokens": 20, "output_tokens": 10, "total_tokens": 30}
_METADATA = {"model_name": "gpt-4o", "finish_reason": "stop"}


class FakeChat(BaseChatModel):
    """Answers at once, so that what is added to it stands out."""

    model_name: str = "gpt-4o"
    max_tokens: int = 1000
    tool_rounds: int = 0

    @property
    def _llm_type(self):
        return "fake"

    @property
    def _identifying_params(self):
        return {"model_name": self.model_name}

    def _get_ls_params(self, stop=None, **kwargs):
        return {"ls_provider": "openai", "ls_model_name": self.model_name, "ls_model_type": "chat"}

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        turn = len(messages) // 2
        asks = [{"name": "look_up", "args": {"page": turn}, "id": f"call-{turn}"}]
        reply = AIMessage(
            "It arrives today.",
            tool_calls=asks if turn < self.tool_rounds else [],
            usage_metadata=_USAGE,
            response_metadata=_METADATA,
        )
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
        return self._generate(messages)

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        for _ in range(CHUNKS - 1):
            yield ChatGenerationChunk(message=AIMessageChunk("word "))
        last = AIMessageChunk(".", usage_metadata=_USAGE, response_metadata=_METADATA)
        yield ChatGenerationChunk(message=last)

    async def _astream(self, messages, stop=None, run_manager=None, **kwargs):
        for chunk in self._stream(messages):
            yield chunk


@tool
def look_up(page: int) -> str:
    """Read one page of the tracking log."""
    return f"Page {page}: in transit."


def invoke(model=None, prompt=QUESTION):
    return partial((model or FakeChat()).invoke, prompt, CONFIG)


def chain(method):
    prompt = ChatPromptTemplate([("system", "You help customers."), ("user", "{question}")])
    runnable = prompt | FakeChat() | StrOutputParser()
    return partial(getattr(runnable, method), {"question": QUESTION}, CONFIG)


def stream(model=None):
    model = model or FakeChat()
    return lambda: sum(1 for _ in model.stream(QUESTION, CONFIG))


def astream():
    model = FakeChat()

    async def read():
        async for _ in model.astream(QUESTION, CONFIG):
            pass

    return read


def agent():
    from langchain.agents import create_agent

    graph = create_agent(FakeChat(tool_rounds=TOOL_ROUNDS), [look_up])
    return partial(graph.invoke, {"messages": [("user", QUESTION)]}, CONFIG)


def long_history():
    turns = [(HumanMessage(f"{QUESTION} ({n})"), AIMessage(f"Soon ({n}).")) for n in range(100)]
    return invoke(prompt=[message for turn in turns for message in turn])


def real(vendor, workload):
    return workload(chat_model(os.environ["PROVIDER_URL"], vendor, max_tokens=1000))


def sized_prompt(kilobytes):
    size = kilobytes * 1000
    return invoke(prompt=(f"{QUESTION} " * size)[:size])


def at_once(calls):
    model = FakeChat()

    async def gather():
        await asyncio.gather(*(model.ainvoke(QUESTION, CONFIG) for _ in range(calls)))

    return gather


# Name: how to build it, the invocations that make a round, and the model calls in one of them.
ON_A_FAKE = {
    "invoke": (invoke, 1000, 1),
    "prompt, model, parser": (partial(chain, "invoke"), 400, 1),
    "the same, async": (partial(chain, "ainvoke"), 300, 1),
    "500 chunks": (stream, 40, 1),
    "500 chunks, async": (astream, 20, 1),
    "agent, 5 tool rounds": (agent, 30, TOOL_ROUNDS + 1),
    "200 messages": (long_history, 500, 1),
}
ON_REAL_CLIENTS = {
    "ChatOpenAI": (partial(real, "openai", invoke), 150, 1),
    "ChatOpenAI, streamed": (partial(real, "openai", stream), 60, 1),
    "ChatAnthropic": (partial(real, "anthropic", invoke), 150, 1),
    "ChatAnthropic, streamed": (partial(real, "anthropic", stream), 60, 1),
}
SCALED = {
    "100 kB prompt": (partial(sized_prompt, 100), 200, 1),
    "1 MB prompt": (partial(sized_prompt, 1000), 40, 1),
    "100 calls at once": (partial(at_once, 100), 10, 100),
    "1,000 calls at once": (partial(at_once, 1000), 1, 1000),
}
WORKLOADS = ON_A_FAKE | ON_REAL_CLIENTS | SCALED


def repeat(invocation, times, runner):
    async def in_turn():
        for _ in range(times):
            await invocation()

    if inspect.iscoroutinefunction(invocation):
        runner.run(in_turn())
    else:
        for _ in range(times):
            invocation()
