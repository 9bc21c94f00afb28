"""This process's calls, from before each is sent until the collector has it."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import shutil
import threading
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from spendfuse import faults
from spendfuse.link import segments
from spendfuse.link.segments import DROPPED, HOLD, SPAN, WHOLE, kept_record, record

SEGMENT_BYTES = 2**20
MAX_SEGMENTS_ON_DISK = 256
MAX_SEGMENTS_IN_MEMORY = 32
BATCH_SPANS = 512
# Totals of `kept` are reported to the collector at once; only the latest can still be news.
_MAX_KEPT = 1000


@dataclass(slots=True, eq=False)
class _Segment:
    path: Path | None = None
    on_disk: bool = False  # all of it
    spans: list[bytes] | None = field(default_factory=list)  # None: to be read back
    count: int = 0
    done: int = 0  # delivered or dropped
    size_bytes: int = 0


class Batch(NamedTuple):
    segment: _Segment
    start: int
    spans: list[bytes]


class Spool:
    """A bounded queue of spans, written through to disk so that it outlives a crash."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.added_calls = 0
        self.done_calls = 0
        self.dropped_calls = 0
        # Re-entrant: the garbage collector may end an abandoned stream at any point.
        self.lock = threading.RLock()
        self._segments: deque[_Segment] = deque()
        self._numbers = itertools.count()
        self._holds: dict[int, bytes] = {}
        self._kept: dict[int, int] = {}
        self._written_off: set[int] = set()
        self._folder_lock: int | None = None
        self._file: int | None = None
        self._whole = True

    def open(self) -> None:
        """Leave a trace on disk, by which others can return this process's credit."""
        with self.lock:
            if not self._segments:
                self._begin_segment()

    def hold(self, span_id: int, hold: bytes) -> None:
        with self.lock:
            if span_id not in self._written_off:
                self._write(record(HOLD, span_id, hold))
                self._holds[span_id] = hold

    def add(self, span_id: int, span: bytes) -> None:
        with self.lock:
            if span_id in self._written_off:
                return
            segment = self._write(record(SPAN, span_id, span))
            self._holds.pop(span_id, None)
            assert segment.spans is not None
            segment.spans.append(span)
            segment.count += 1
            self.added_calls += 1

    def keep(self, lease_number: int, total: int) -> None:
        with self.lock:
            self._write(kept_record(lease_number, total))
            self._kept.pop(lease_number, None)
            self._kept[lease_number] = total
            if len(self._kept) > _MAX_KEPT:
                del self._kept[next(iter(self._kept))]

    def unfinished(self) -> segments.Contents:
        with self.lock:
            return segments.Contents([], dict(self._holds), dict(self._kept), self.dropped_calls)

    def write_off(self, span_id: int, span: bytes) -> None:
        """End a call that is in flight. Its real end, should it come, would count it twice."""
        with self.lock:
            self.add(span_id, span)
            self._written_off.add(span_id)

    def next_batch(self) -> Batch | None:
        """The oldest spans, until `acknowledge` is called for them."""
        with self.lock:
            while self._segments:
                segment = self._segments[0]
                if segment.done < segment.count and segment.spans is None:
                    self._read_back(segment)
                if spans := (segment.spans or [])[segment.done : segment.done + BATCH_SPANS]:
                    return Batch(segment, segment.done, spans)
                if len(self._segments) == 1:
                    break
                self._remove_oldest()
            return None

    def acknowledge(self, batch: Batch, rejected_calls: int = 0) -> None:
        with self.lock:
            if batch.segment.done == batch.start:
                batch.segment.done += len(batch.spans)
                self.done_calls += len(batch.spans)
            else:
                self.dropped_calls -= len(batch.spans)  # they were dropped while on their way
            if rejected_calls:
                self._count_dropped(rejected_calls, "the collector rejected them")

    def remove_if_empty(self) -> None:
        """Take the folder away. A later call makes it anew."""
        with self.lock:
            if self.done_calls == self.added_calls and not self._holds:
                shutil.rmtree(self.folder, ignore_errors=True)
                self.let_go()
                self._segments.clear()

    @property
    def is_on_disk(self) -> bool:
        return all(s.on_disk or s.done == s.count for s in list(self._segments))

    def let_go(self) -> None:
        """Close its descriptors. A forked child must, or its parent would seem to live on."""
        for descriptor in (self._file, self._folder_lock):
            if descriptor is not None:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        self._file = self._folder_lock = None

    def _write(self, data: bytes) -> _Segment:
        if not self._segments or self._segments[-1].size_bytes >= SEGMENT_BYTES:
            self._begin_segment()
        segment = self._segments[-1]
        segment.size_bytes += len(data)
        if self._file is not None:
            try:
                _write_all(self._file, data)
            except OSError as error:
                self._give_up_disk(segment, error)
        return segment

    def _begin_segment(self) -> None:
        self._close_file()
        if len(self._segments) > 1 and self._segments[-1].on_disk:
            self._segments[-1].spans = None
        segment = _Segment()
        self._segments.append(segment)
        restated = [record(HOLD, *hold) for hold in list(self._holds.items())]
        restated += [kept_record(*kept) for kept in list(self._kept.items())]
        try:
            if self._folder_lock is None:
                self._make_folder()
            draft = self.folder / "draft"
            self._file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            _write_all(self._file, b"".join((record(DROPPED, self.dropped_calls), *restated)))
            segment.path = draft.replace(segments.segment_path(self.folder, next(self._numbers)))
            segment.on_disk = True
        except OSError as error:
            self._give_up_disk(segment, error)
        while (
            len(self._segments) > MAX_SEGMENTS_ON_DISK
            or sum(not segment.on_disk for segment in self._segments) > MAX_SEGMENTS_IN_MEMORY
        ):
            self._remove_oldest()

    def _make_folder(self) -> None:
        # Under another name until it is locked, or a sibling would take it for a dead process's.
        draft = self.folder.with_name(f".{self.folder.name}")
        for parent in reversed(draft.parents[:3]):
            parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.mkdir(mode=0o700)
        try:
            self._folder_lock = segments.lock_folder(draft)
            if self._whole:
                (draft / WHOLE).write_bytes(segments.boot_id())
            draft.rename(self.folder)
        except OSError:
            self.let_go()
            shutil.rmtree(draft, ignore_errors=True)
            raise

    def _give_up_disk(self, segment: _Segment, error: OSError) -> None:
        """Go on in memory, until the next segment tries again."""
        segment.on_disk = self._whole = False
        self._close_file()
        with contextlib.suppress(OSError):
            (self.folder / WHOLE).unlink()
        faults.warn_once(
            "state folder",
            f"can't write in {self.folder.parent} ({error.strerror}); spend is kept in memory "
            "only. Set SPENDFUSE_HOME to a folder that can be written",
        )

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                os.close(file)

    def _read_back(self, segment: _Segment) -> None:
        assert segment.path is not None
        try:
            segment.spans = segments.read_segment(segment.path)[0].spans
        except OSError:
            segment.spans = []

    def _remove_oldest(self) -> None:
        segment = self._segments.popleft()
        if segment.path is not None:
            with contextlib.suppress(OSError):
                segment.path.unlink()
        if lost := segment.count - segment.done:
            segment.done = segment.count
            self.done_calls += lost
            self._count_dropped(lost, "the spool is full or was damaged")

    def _count_dropped(self, calls: int, reason: str) -> None:
        self.dropped_calls += calls
        self._write(record(DROPPED, self.dropped_calls))
        faults.warn_once(reason, f"calls will be missing from reports: {reason}")


def _write_all(file: int, data: bytes) -> None:
    if os.write(file, data) < len(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
