"""Token allowances for input that isn't text. These are estimates: no true bound exists."""

from __future__ import annotations

from typing import Literal, NamedTuple

MediaKind = Literal["image", "audio", "video", "file", "text"]


class Allowance(NamedTuple):
    bound: int
    estimate: int


# Providers scale an image down before they count it, so its size in bytes says nothing.
_IMAGE = Allowance(bound=5_000, estimate=1_100)
# Media behind a URL or a file id, whose size can't be seen.
_REMOTE = Allowance(bound=20_000, estimate=3_000)
# Bytes for each token, when densely packed and as usually packed. Audio is billed at up to 32
# tokens a second (16 and 128 kbit/s), video at 300 (0.25 and 2 Mbit/s), a PDF at 3,000 a page.
_BYTES_PER_TOKEN: dict[MediaKind, tuple[int, int]] = {
    "audio": (64, 500),
    "video": (100, 800),
    "file": (20, 60),
    "text": (1, 4),
}


def media_allowance(kind: MediaKind, size_bytes: int | None) -> Allowance:
    if kind == "image":
        return _IMAGE
    if size_bytes is None:
        return _REMOTE
    dense, usual = _BYTES_PER_TOKEN[kind]
    # Even the smallest PDF or video is billed a picture of its one page or frame.
    least = _IMAGE if kind in ("file", "video") else Allowance(0, 0)
    return Allowance(least.bound + size_bytes // dense, least.estimate + size_bytes // usual)


def sealed_allowance(base64_length: int) -> Allowance:
    """Encrypted reasoning or search results, which are billed as the text inside them."""
    return Allowance(bound=base64_length // 3, estimate=base64_length // 6)
