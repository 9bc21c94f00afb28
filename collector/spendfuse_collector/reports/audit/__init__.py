"""Finds waste in the ledger: one module for each kind of finding."""
