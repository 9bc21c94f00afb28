"""A retrieval pipeline with a budget for each stage. When it can't afford the answer, it still
returns the documents that it found.

    python examples/staged_retrieval.py
"""

import textwrap
from contextlib import suppress
from dataclasses import dataclass

import wordy_provider
from langchain_core.documents import Document
from langchain_core.language_models import BaseChatModel

import spendfuse

LIBRARY = {
    "returns": "Unworn items can be returned within 30 days.",
    "shipping": "We ship to all of Europe in 3 to 5 working days.",
    "warranty": "This clause sets out what the warranty covers and what it leaves out. " * 900,
}


@dataclass
class Result:
    documents: list[Document]
    answer: str | None
    report: spendfuse.Report


def search(query: str) -> list[Document]:
    return [Document(text, id=topic) for topic, text in LIBRARY.items() if topic in query.lower()]


def ask(llm: BaseChatModel, question: str) -> Result:
    keywords, answer = "", None
    # Inside run(), the two invokes are one run, and each run_name is a stage of it.
    with spendfuse.run(), spendfuse.Budget(usd=0.02, name="question") as budget:
        # Keywords only improve the search, so the pipeline goes on without them.
        with suppress(spendfuse.BudgetExceeded), spendfuse.Budget(usd=0.004, name="rewrite"):
            keywords = llm.invoke(f"List keywords for: {question}", {"run_name": "rewrite"}).text

        documents = search(f"{question} {keywords}")
        sources = "\n\n".join(document.page_content for document in documents)

        with suppress(spendfuse.BudgetExceeded), spendfuse.Budget(usd=0.018, name="answer"):
            answer = llm.invoke(f"{sources}\n\n{question}", {"run_name": "answer"}).text
    return Result(documents, answer, budget.report())


def main():
    llm = wordy_provider.chat_model()
    for question in ("How long does shipping take?", "What does the warranty cover?"):
        result = ask(llm, question)
        found = ", ".join(document.id for document in result.documents)
        reply = result.answer or f"Too long to answer within the budget. Please read: {found}"
        print(question, textwrap.shorten(reply, 88), result.report, sep="\n", end="\n\n")


if __name__ == "__main__":
    main()
