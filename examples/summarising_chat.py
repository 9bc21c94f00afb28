"""A chat with one budget for the whole conversation. The less is left, the sooner it folds its
history into a summary, and the summaries come out of the same budget.

    python examples/summarising_chat.py
"""

from decimal import Decimal

import wordy_provider
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AnyMessage, HumanMessage, SystemMessage
from langchain_core.messages.utils import count_tokens_approximately

import spendfuse

# With $0.10 left, the history may have 3,000 tokens. With $0.05, half as many.
HISTORY_TOKENS_PER_USD = 30_000
# A history shorter than this costs less to send again than to summarise.
LEAST_HISTORY_TOKENS = 1_500


class Chat:
    def __init__(self, llm: BaseChatModel, usd: Decimal) -> None:
        self.llm = llm
        self.budget = spendfuse.Budget(usd=usd, name="conversation")
        self.history: list[AnyMessage] = []

    def say(self, text: str) -> str:
        """Raises BudgetExceeded once the conversation's budget is spent."""
        with self.budget, spendfuse.run():  # entered at each turn, a Budget keeps what was spent
            allowed_tokens = spendfuse.remaining()["usd"] * HISTORY_TOKENS_PER_USD
            if count_tokens_approximately(self.history) > max(allowed_tokens, LEAST_HISTORY_TOKENS):
                self.summarise()
            question = HumanMessage(text)
            reply = self.llm.invoke([*self.history, question], {"run_name": "reply"})
        self.history += [question, reply]
        return reply.text

    def summarise(self) -> None:
        """Replace all but the last exchange."""
        ask = HumanMessage("Summarise our conversation so far. Keep names, numbers and decisions.")
        summary = self.llm.invoke([*self.history[:-2], ask], {"run_name": "summary"})
        self.history[:-2] = [SystemMessage(f"The conversation so far: {summary.text}")]


def main():
    chat = Chat(wordy_provider.chat_model(), usd=Decimal("0.15"))
    for turn in range(1, 100):
        try:
            chat.say(f"Tell me more about day {turn} of the trip.")
        except spendfuse.BudgetExceeded as stop:
            print(f"turn {turn:>2}: {stop}")
            break
        print(f"turn {turn:>2}: {len(chat.history):>2} messages of history")
    print(f"\n{chat.budget.report()}")


if __name__ == "__main__":
    main()
