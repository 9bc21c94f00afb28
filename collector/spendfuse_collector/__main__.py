"""`python -m spendfuse_collector` is the `spendfuse` command."""

from spendfuse_collector.cli.main import main

main(prog_name="spendfuse")
