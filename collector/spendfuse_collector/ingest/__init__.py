"""OTLP spans to ledger entries."""
