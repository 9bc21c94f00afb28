"""The one admission path: admit, hold, settle and latch. No LangChain, no network."""
