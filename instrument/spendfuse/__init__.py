"""Prices every LangChain model call, and stops the one that would break a budget."""
