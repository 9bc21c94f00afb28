"""Delivers what dead processes left in their spools, and returns their credit."""

from __future__ import annotations

import contextlib
import re
import shutil
import time
from collections import Counter
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

from spendfuse import faults
from spendfuse.link.delivery import Courier, UndeliveredError
from spendfuse.link.encoding import write_off
from spendfuse.link.segments import (
    WHOLE,
    Contents,
    boot_id,
    lock_folder,
    read_segment,
    segment_paths,
    unlock_folder,
)
from spendfuse.link.spool import BATCH_SPANS
from spendfuse.settings import Settings
from spendfuse.wire.leases import Farewell

_HOLDER_ID = re.compile(r"[0-9a-f]{16}")


class SpoolStatus(NamedTuple):
    """Of the spools that no live process has."""

    orphaned: int
    size_bytes: int
    dropped_calls: int


def replay_spools(settings: Settings, timeout_seconds: float) -> bool:
    """Deliver every dead process's spool. False if the collector or the time didn't allow it."""
    with contextlib.closing(Courier(settings)) as courier:
        try:
            replay_all(settings.spool, courier, time.monotonic() + timeout_seconds)
        except UndeliveredError:
            return False
    return True


def spool_status(root: Path) -> SpoolStatus:
    orphaned = size_bytes = dropped_calls = 0
    for folder in _orphans(root):
        paths = segment_paths(folder)
        orphaned += 1
        size_bytes += sum(path.stat().st_size for path in paths)
        dropped_calls += read_segment(paths[-1])[0].dropped_calls if paths else 0
    return SpoolStatus(orphaned, size_bytes, dropped_calls)


def spool_folders(root: Path) -> list[Path]:
    try:
        return [path for path in root.iterdir() if _HOLDER_ID.fullmatch(path.name)]
    except OSError:
        return []


def replay_all(root: Path, courier: Courier, deadline: float) -> None:
    """Raises UndeliveredError. What is sent twice is counted once, so it may stop anywhere."""
    with contextlib.closing(_orphans(root)) as orphans:
        for folder in orphans:
            try:
                _replay(folder, courier, deadline)
            except OSError as error:
                problem = f"can't deliver the spools in {root} ({error.strerror})"
                faults.warn_once("state folder", problem)


def write_off_all(contents: Contents) -> tuple[dict[int, bytes], Counter[int], Counter[int]]:
    """The estimated span of each call in flight; and by lease, what stays kept and is charged."""
    spans, kept, charged = {}, Counter(contents.kept), Counter[int]()
    for span_id, hold in contents.holds.items():
        spans[span_id], holds = write_off(hold)
        for lease_number, held, estimate in holds:
            kept[lease_number] += max(0, held - estimate)
            charged[lease_number] += estimate
    return spans, +kept, charged


def _orphans(root: Path) -> Generator[Path, None, None]:
    """The folders whose processes are dead, each locked until the next is asked for."""
    for folder in spool_folders(root):
        try:
            descriptor = lock_folder(folder)
        except OSError:
            continue
        try:
            if folder.exists():  # else another has just delivered it
                yield folder
        finally:
            unlock_folder(descriptor)


def _replay(folder: Path, courier: Courier, deadline: float) -> None:
    marker, paths = folder / WHOLE, segment_paths(folder)
    last, lost_calls = Contents(), 0
    for path in paths:
        last, intact = read_segment(path)
        rejected = _send(last.spans, courier, deadline)
        if rejected or not intact:
            lost_calls += rejected + (not intact)  # of a damaged stretch, at least one
            marker.unlink(missing_ok=True)
        if path is not paths[-1]:
            path.unlink()
    # With records missing, a hold may be of a call that has ended, and credit may be spent.
    whole = marker.exists() and marker.read_bytes() == boot_id()
    spans, kept, _ = write_off_all(last if whole else Contents())
    dropped_calls = last.dropped_calls + lost_calls + _send([*spans.values()], courier, deadline)
    farewell = Farewell(
        holder=folder.name,
        kept=list(kept.items()),
        dropped_calls=dropped_calls,
        complete=whole and not dropped_calls,
    )
    courier.send_farewell(farewell, deadline)
    shutil.rmtree(folder)


def _send(spans: Sequence[bytes], courier: Courier, deadline: float) -> int:
    starts = range(0, len(spans), BATCH_SPANS)
    return sum(courier.send_spans(spans[at : at + BATCH_SPANS], deadline) for at in starts)
