"""Counts a PDF's pages without parsing it. They are billed, and its size says little of them."""

from __future__ import annotations

import contextlib
import re
import zlib
from itertools import islice

_PAGE = re.compile(rb"/Type\s*/Page\b")
# Since version 1.5 a PDF may keep its objects, pages among them, in compressed streams.
_OBJECT_STREAM = re.compile(rb"/ObjStm.{0,256}?stream\r?\n", re.DOTALL)
_MOST_STREAMS = 256
_STREAM_BYTES = 128 * 1024


def count_pages(pdf: bytes) -> int:
    """0 if they can't be seen, as in an encrypted file."""
    pages = len(_PAGE.findall(pdf))
    for stream in islice(_OBJECT_STREAM.finditer(pdf), _MOST_STREAMS):
        packed = pdf[stream.end() : stream.end() + _STREAM_BYTES]
        with contextlib.suppress(zlib.error):
            pages += len(_PAGE.findall(zlib.decompressobj().decompress(packed, _STREAM_BYTES)))
    return pages
