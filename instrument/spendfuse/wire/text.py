"""Text as the collector stores it. A program cleans its labels the same way, so keys agree."""

import hashlib
import re

MAX_LABEL_CHARS = 256

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def storable(text: str) -> str:
    """With U+FFFD for what Postgres or protobuf would refuse: NUL and lone surrogates."""
    return text if text.isprintable() else _UNSTORABLE.sub("\ufffd", text)


def clean_text(text: str) -> str:
    """Storable and short enough. A text that is cut ends in a hash, so that two stay two."""
    if len(text) <= MAX_LABEL_CHARS:
        return text if text.isprintable() else storable(text)
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
    return f"{storable(text[: MAX_LABEL_CHARS - len(digest) - 1])}~{digest}"
