"""Label values, made the same on both sides: a lease and a span must name one account."""

import hashlib

MAX_LABELS = 32
MAX_LABEL_CHARS = 256


def clean_label(text: str) -> str:
    """Text that any database can store and index. Long values stay apart, by their hash."""
    if len(text) <= MAX_LABEL_CHARS and text.isprintable():
        return text
    raw = text.encode("utf-8", "surrogatepass")
    text = raw.decode("utf-8", "replace").replace("\0", "\ufffd")
    if len(text) > MAX_LABEL_CHARS:
        return f"{text[: MAX_LABEL_CHARS - 17]}~{hashlib.sha256(raw).hexdigest()[:16]}"
    return text
