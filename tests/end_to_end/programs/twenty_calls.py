"""One run of twenty calls, in a program that knows nothing of Spendfuse."""

import sys

from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI

model = ChatOpenAI(model="gpt-4o", base_url=f"{sys.argv[1]}/v1", api_key="key", max_retries=0)
research = RunnableLambda(lambda question: model.invoke(question), name="research")
answers = 0


def work(question):
    global answers
    for _ in range(20):
        research.with_config(run_name="research").invoke(question)
        answers += 1


try:
    RunnableLambda(work).invoke("Why?", {"metadata": {"tenant": "acme"}})
except Exception as error:
    print(f"{type(error).__name__} after {answers}")
    sys.exit(3)
