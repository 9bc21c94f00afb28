"""Checks of the rules file, its receivers and the state folder."""

import asyncio
import tempfile
from collections.abc import Iterator
from pathlib import Path

from spendfuse.link.replay import spool_folders, spool_status
from spendfuse.rules.advice import advise
from spendfuse.rules.model import RuleSet
from spendfuse.settings import Settings
from spendfuse_collector.cli.checks.verdicts import Verdict
from spendfuse_collector.words import counted


def check_rules(path: Path, rules: RuleSet, *, without_collector: bool) -> Iterator[Verdict]:
    shared = [rule.name for rule in rules.rules if not rule.is_local]
    if shared and without_collector:
        yield Verdict(
            "fault",
            "rules",
            f"SPENDFUSE_RULES names shared rules, which need a collector: {', '.join(shared)}",
            "Use `spendfuse run`, or `spendfuse serve` and SPENDFUSE_URL.",
        )
    else:
        yield Verdict("ok", "rules", f"{path} is valid: {counted(len(rules.rules), 'rule')}")
    for note in advise(rules):
        yield Verdict("note", "rules", note)


def check_receivers(rules: RuleSet | None) -> Iterator[Verdict]:
    if rules is None or not rules.receivers:
        cure = "Give --rules a file with `receivers`; a collector never hands out its own."
        yield Verdict("fault", "receivers", "there is none to send to", cure)
        return
    from spendfuse_collector.alerts.trial import try_receivers

    for receiver, kind, error in asyncio.run(try_receivers(rules)):
        if error is None:
            yield Verdict("ok", "receivers", f"{receiver} ({kind}) took a test message")
        else:
            cure = f"Check its URL under `receivers` > `{receiver}`, and the variables named there."
            yield Verdict("fault", "receivers", f"{receiver} ({kind}): {error}", cure)


def check_state_folder(settings: Settings) -> Iterator[Verdict]:
    home = settings.home
    try:
        nearest = next(folder for folder in (home, *home.parents) if folder.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"trial")
    except OSError as error:
        yield Verdict(
            "fault",
            "spool",
            f"can't write in {home} ({error.strerror}), so a crash would lose its last calls",
            "Set SPENDFUSE_HOME to a folder that can be written; in a container, a volume.",
        )
        return
    of_runs = [spool for runs in home.glob("spool/run-*") for spool in spool_folders(runs)]
    found = False
    for spools, cure in (
        ([settings.spool], "The next guarded program with this state folder delivers them."),
        (of_runs, "The next `spendfuse run` delivers them."),
    ):
        statuses = [spool_status(spool) for spool in spools]
        if orphaned := sum(status.orphaned for status in statuses):
            found = True
            size_kb = sum(status.size_bytes for status in statuses) / 1000
            text = (
                f"{counted(orphaned, 'spool')} of ended programs ({size_kb:,.0f} kB) not yet sent"
            )
            yield Verdict("note", "spool", text, cure)
        if dropped := sum(status.dropped_calls for status in statuses):
            text = f"{counted(dropped, 'call')} did not fit, and will be missing from reports"
            yield Verdict(
                "fault", "spool", text, "Mend the way to the collector, or free the disk."
            )
    if not found:
        yield Verdict("ok", "spool", f"{home} can be written, and no calls are left in it")
