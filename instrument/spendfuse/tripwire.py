"""Starts Spendfuse when a program first imports LangChain."""
