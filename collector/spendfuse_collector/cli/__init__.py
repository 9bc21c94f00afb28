"""The `spendfuse` command."""
