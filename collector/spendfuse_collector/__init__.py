"""The Spendfuse collector: the ledger, shared budgets, alerts and the kill switch."""
