"""Picks the few events that carry usage out of a response's bytes, as they pass to the client."""

from __future__ import annotations

from spendfuse import faults
from spendfuse.pricing.usage import Reading
from spendfuse.providers.formats import Reply, parse

# Searching a block at a time costs far less than looking at each chunk.
_BLOCK_BYTES = 64 * 1024


class Body:
    __slots__ = ("_chunks", "_ended", "_is_stream", "_room_bytes", "reply")

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self._chunks: list[bytes] = []
        self._room_bytes = _BLOCK_BYTES
        self._is_stream = False
        self._ended = False

    def feed(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._room_bytes -= len(chunk)
        if self._room_bytes < 0:
            try:
                self._digest()
            except Exception:
                faults.report("reading a provider's stream")

    def end(self) -> None:
        self._ended = True

    def reading(self) -> Reading:
        self._digest()
        return self.reply.reading()

    def _digest(self) -> None:
        # Another thread may be feeding a stream that this one has cut.
        chunks, self._chunks = self._chunks, []
        data = b"".join(chunks)
        # Servers are careless about the content type, but JSON shows in the first character.
        self._is_stream = self._is_stream or data.lstrip()[:1] not in (b"{", b"[", b"")
        if self._is_stream:
            whole = len(data) if self._ended else data.rfind(b"\n") + 1
            self._take_events(data[:whole])
            self.reply.closed = self.reply.closed or self._ended
            data = data[whole:]
        elif self._ended and data:
            self.reply.take_body(data)
            data = b""
        if data:
            self._chunks.insert(0, data)
        # Doubling keeps the copying of one huge event linear.
        self._room_bytes = max(_BLOCK_BYTES, len(data))

    def _take_events(self, lines: bytes) -> None:
        reply = self.reply
        places = [lines.rfind(marker) for marker in reply.last_with]
        for marker in reply.each_with:
            place = lines.find(marker)
            while place >= 0:
                places.append(place)
                # On from the end of the line, however often the marker is in it.
                place = lines.find(marker, _line_end(lines, place))
        for start in sorted({lines.rfind(b"\n", 0, at) + 1 for at in places if at >= 0}):
            event = parse(lines[start : _line_end(lines, start)].removeprefix(b"data:"))
            if isinstance(event, dict):
                reply.take(event)
        # Clients stop reading at this line, so the body's own end is never seen.
        if lines[-16:].rstrip().endswith(b"[DONE]"):
            reply.closed = True


def _line_end(lines: bytes, place: int) -> int:
    end = lines.find(b"\n", place)
    return len(lines) if end < 0 else end
