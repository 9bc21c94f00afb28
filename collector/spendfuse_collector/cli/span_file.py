"""Loads a file of exported spans into a throwaway database, for commands to report on."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

from spendfuse.rules.loader import load_rules
from spendfuse.rules.model import RuleSet
from spendfuse.rules.problems import RulesError
from spendfuse_collector.cli.database import opened_database
from spendfuse_collector.cli.output import safe_text
from spendfuse_collector.control.live_rules import offer
from spendfuse_collector.ingest import otlp_json
from spendfuse_collector.ingest.intake import TRANSACTION_ENTRIES
from spendfuse_collector.ingest.limits import MAX_BODY_BYTES
from spendfuse_collector.ingest.otlp import BadBody, TooLarge
from spendfuse_collector.ingest.reader import SpanReader
from spendfuse_collector.ingest.recording import record
from spendfuse_collector.store.database import sqlite_url
from spendfuse_collector.store.entries import Entry

_FORMAT = "OTLP JSON lines, as the OpenTelemetry Collector's file exporter writes"


@contextlib.contextmanager
def database_from_file(path: Path, rules_path: Path | None = None) -> Iterator[str]:
    """The URL of a database that holds the file's calls, read as the collector would read them."""
    try:
        rules = load_rules(rules_path) if rules_path else RuleSet()
    except RulesError as error:
        raise click.ClickException(str(error)) from None
    # Only how spans are read: nothing is to be charged, killed or alerted on.
    rules = rules.model_copy(update={"rules": (), "receivers": {}})
    with tempfile.TemporaryDirectory(prefix="spendfuse-") as folder:
        url = sqlite_url(Path(folder))
        asyncio.run(_load(url, rules, path))
        yield url


async def _load(url: str, rules: RuleSet, path: Path) -> None:
    async with opened_database(url) as db:
        await db.write(offer, "serve", rules, "start")
        batch: list[Entry] = []
        for entry in _entries(path, SpanReader(rules)):
            batch.append(entry)
            if len(batch) == TRANSACTION_ENTRIES:
                await db.write(record, rules, batch)
                batch = []
        if batch:
            await db.write(record, rules, batch)


def _entries(path: Path, reader: SpanReader) -> Iterator[Entry]:
    rejected: Counter[str] = Counter()
    spans, bad_lines, first_problem = 0, 0, ""
    for number, line in enumerate(_lines(path), 1):
        try:
            batches = otlp_json.read_batches(line) if line.strip() else []
        except (BadBody, TooLarge) as error:
            bad_lines += 1
            reason = error if isinstance(error, TooLarge) else "not an OTLP JSON request"
            first_problem = first_problem or f"line {number}: {reason}"
            continue
        for entry in reader.read_all(batches, otlp_json.read_span, rejected):
            spans += 1
            if entry:
                yield entry
    name = safe_text(path)
    if not spans:
        found = f" ({first_problem})" if first_problem else ""
        raise click.ClickException(f"{name} holds no spans{found}; expected {_FORMAT}")
    if bad_lines:
        click.echo(f"{name}: lines skipped: {bad_lines:,}, from {first_problem}", err=True)
    for reason, count in rejected.items():
        click.echo(f"{name}: spans skipped: {count:,}, each because {reason}", err=True)


def _lines(path: Path) -> Iterator[bytes]:
    size, hidden = path.stat().st_size, not sys.stderr.isatty()
    bar = click.progressbar(length=size, label="Reading spans", file=sys.stderr, hidden=hidden)
    with path.open("rb") as file, bar:
        while line := file.readline(MAX_BODY_BYTES + 1):
            if len(line) > MAX_BODY_BYTES:
                raise click.ClickException(
                    f"{safe_text(path)} has a line of over {MAX_BODY_BYTES // 2**20} MiB; "
                    f"expected {_FORMAT}"
                )
            bar.update(len(line))
            yield line
