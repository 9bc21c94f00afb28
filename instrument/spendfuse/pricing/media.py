"""Token allowances for input that isn't text. These are estimates: no true bound exists."""

from __future__ import annotations

import base64
import re
from typing import Literal, NamedTuple

from spendfuse.pricing.pdf import count_pages

MediaKind = Literal["image", "audio", "video", "file", "text"]


class Allowance(NamedTuple):
    bound: int
    estimate: int


# Providers scale an image down before they count it, so its size in bytes says nothing.
# Claude's largest is 4,784 tokens.
IMAGE = Allowance(bound=5_000, estimate=1_100)
_DEARER_IMAGES = (
    # It counts 2,833 tokens, and 5,667 for each of up to eight tiles.
    (re.compile(r"gpt-4o-mini"), 48_169),
    # These can take an image at its own size. This allows for a photograph of 12 megapixels.
    (re.compile(r"gpt-(5\.[4-9]|[6-9])"), 15_000),
)
# A page is billed as its text and as a picture.
_PDF_PAGE = Allowance(bound=5_000, estimate=1_500)
# Media behind a URL or a file id, whose size can't be seen.
_REMOTE = Allowance(bound=20_000, estimate=3_000)
# Bytes for each token, when densely packed and as usually packed. Audio is billed at up to 32
# tokens a second (16 and 128 kbit/s), and video at 300 (0.25 and 2 Mbit/s).
_BYTES_PER_TOKEN: dict[MediaKind, tuple[int, int]] = {
    "audio": (64, 500),
    "video": (100, 800),
    "file": (20, 60),
    "text": (1, 4),
}


def media_allowance(kind: MediaKind, data: str | bytes | None) -> Allowance:
    """`data` is bytes or base64; None if the media is elsewhere."""
    if kind == "image":
        return IMAGE
    if data is None:
        return _REMOTE
    if pages := _pdf_pages(data):
        return Allowance(pages * _PDF_PAGE.bound, pages * _PDF_PAGE.estimate)
    size_bytes = len(data) if isinstance(data, bytes) else len(data) * 3 // 4
    dense, usual = _BYTES_PER_TOKEN[kind]
    # Even the smallest PDF or video is billed a picture of its one page or frame.
    least = IMAGE if kind in ("file", "video") else Allowance(0, 0)
    return Allowance(least.bound + size_bytes // dense, least.estimate + size_bytes // usual)


def _pdf_pages(data: str | bytes) -> int:
    if isinstance(data, bytes):
        return count_pages(data) if data.startswith(b"%PDF-") else 0
    try:
        return count_pages(base64.b64decode(data)) if data.startswith("JVBERi") else 0
    except ValueError:
        return 0


def extra_image_tokens(model: str) -> int:
    """What an image may count on this model, beyond its allowance."""
    most = (tokens for name, tokens in _DEARER_IMAGES if name.search(model.lower()))
    return next(most, IMAGE.bound) - IMAGE.bound


def sealed_allowance(base64_length: int) -> Allowance:
    """Encrypted reasoning or search results, which are billed as the text inside them."""
    return Allowance(bound=base64_length // 3, estimate=base64_length // 6)
