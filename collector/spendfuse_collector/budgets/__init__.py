"""Shared accounts, their limits and their leases."""
