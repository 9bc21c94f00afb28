"""A spool on disk: one folder for each process, locked while it lives, of numbered segments.

A segment is a run of records, and starts by restating the calls in flight and the running totals,
so the newest alone tells how its process ended.
"""

from __future__ import annotations

import os
import struct
import sys
import zlib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

# The kinds of record, with what their number and content are.
HOLD = 1  # a span id; `encode_hold`
SPAN = 2  # a span id, whose hold this ends; `encode_span`
KEPT = 3  # a lease's number; its total of `kept`
DROPPED = 4  # the total of dropped calls; nothing

# Present while every record has reached the folder. It holds the boot id: writes are not synced,
# so a machine that has restarted may have lost the last of them.
WHOLE = "whole"

_HEAD = struct.Struct("<BQII")  # kind, number, length, checksum


@dataclass
class Contents:
    spans: list[bytes] = field(default_factory=list)
    holds: dict[int, bytes] = field(default_factory=dict)  # of the calls in flight
    kept: dict[int, int] = field(default_factory=dict)
    dropped_calls: int = 0


def record(kind: int, number: int, content: bytes = b"") -> bytes:
    return _HEAD.pack(kind, number, len(content), zlib.crc32(content, kind)) + content


def kept_record(lease_number: int, total: int) -> bytes:
    return record(KEPT, lease_number, total.to_bytes(16))


def read_segment(path: Path) -> tuple[Contents, bool]:
    """What it holds, and whether that is all: a torn last record is no loss, but damage is."""
    data, at, contents = path.read_bytes(), 0, Contents()
    while at + _HEAD.size <= len(data):
        kind, number, length, checksum = _HEAD.unpack_from(data, at)
        at += _HEAD.size + length
        if at > len(data):
            break
        content = data[at - length : at]
        if not kind or zlib.crc32(content, kind) != checksum:
            return contents, False
        if kind == HOLD:
            contents.holds[number] = content
        elif kind == SPAN:
            contents.holds.pop(number, None)
            contents.spans.append(content)
        elif kind == KEPT:
            contents.kept[number] = int.from_bytes(content)
        elif kind == DROPPED:
            contents.dropped_calls = number
    return contents, True


def segment_path(folder: Path, number: int) -> Path:
    return folder / f"{number:010d}.calls"


def segment_paths(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("[0-9]*.calls"))


def lock_folder(folder: Path) -> int:
    """A descriptor that holds the lock until it is closed or its process dies. Raises OSError."""
    if sys.platform == "win32":
        raise OSError(0, "a spool needs POSIX file locks")
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def unlock_folder(descriptor: int) -> None:
    """Closing alone would leave it locked by any child that was forked meanwhile."""
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


@cache
def boot_id() -> bytes:
    """Empty where the system has none to give."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        return b""
