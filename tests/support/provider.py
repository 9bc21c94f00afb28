"""A model provider on loopback that keeps the true bill.

    llm = provider.chat("anthropic", max_tokens=500)      # a real client
    provider.script(Reply(status=429), Reply(tokens=20))  # the next two requests
    provider.always(Reply(endless=True))                  # the rest; or a function of the request
    provider.bill_usd, provider.requests, provider.peak_concurrency

`python -m tests.support.provider` serves in its own process: it prints its URL, and `GET /bill`
gives the totals.
"""

import argparse
import json
import select
import socket
import socketserver
import threading
import time
from collections import deque
from contextlib import suppress
from decimal import Decimal
from http import HTTPStatus
from itertools import count

import pytest

from tests.support.provider_bill import RATES, Reply, Request, count_tokens, prose
from tests.support.provider_clients import VENDORS, chat_model, completion_model, embedding_model
from tests.support.provider_formats import read_request

__all__ = ["VENDORS", "Provider", "Reply", "Request", "count_tokens", "prose", "provider"]

_KEEP_ALIVE_SECONDS = 0.05
_ENDLESS_CHUNK_SECONDS = 0.002
_TOOL_CALL_TOKENS = 20


class Provider:
    def __init__(self, port=0, *, keeps_bodies=True):
        self.rates = dict(RATES)  # a model that isn't here is billed as gpt-4o
        self.requests = []
        self.in_flight = 0
        self.peak_concurrency = 0
        self._keeps_bodies = keeps_bodies
        self._script = deque()
        self._default = Reply()
        self._changed = threading.Condition()
        self._server = _Server(("127.0.0.1", port), _Connection)
        self._server.provider = self
        self._server.connections = set()
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._server.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def script(self, *replies):
        """Answer the next requests with these, in order."""
        self._script.extend(replies)

    def always(self, reply):
        """Answer unscripted requests with this `Reply`, or with `reply(request)`."""
        self._default = reply

    def chat(self, vendor="openai", **options):
        return chat_model(self.url, vendor, **options)

    def completions(self, **options):
        return completion_model(self.url, **options)

    def embeddings(self, **options):
        return embedding_model(self.url, **options)

    def cost_nano_usd(self, request):
        return request.cost_nano_usd(self.rates.get(request.model, RATES["gpt-4o"]))

    @property
    def bill_nano_usd(self):
        return sum(map(self.cost_nano_usd, list(self.requests)))

    @property
    def bill_usd(self):
        return Decimal(self.bill_nano_usd).scaleb(-9)

    @property
    def input_tokens(self):
        return sum(request.input_tokens for request in list(self.requests))

    @property
    def output_tokens(self):
        return sum(request.output_tokens for request in list(self.requests))

    def wait_for_requests(self, number, timeout_seconds=30):
        self._wait(lambda: len(self.requests) >= number, timeout_seconds, f"{number} requests")

    def wait_until_idle(self, timeout_seconds=30):
        """Wait until every reply has ended or been closed, so that the bill is final."""
        self._wait(lambda: not self.in_flight, timeout_seconds, "every stream to close")

    def _wait(self, condition, timeout_seconds, what):
        with self._changed:
            assert self._changed.wait_for(condition, timeout_seconds), f"gave up waiting for {what}"

    def begin(self, request):
        with self._changed:
            request.number, request.started_at = len(self.requests), time.monotonic()
            self.requests.append(request)
            self.in_flight += 1
            self.peak_concurrency = max(self.peak_concurrency, self.in_flight)
            self._changed.notify_all()
            reply = self._script.popleft() if self._script else self._default
        return reply(request) if callable(reply) else reply

    def end(self, request):
        with self._changed:
            if request.ended_at is None:
                request.ended_at = time.monotonic()
                self.in_flight -= 1
                self._changed.notify_all()
        if not self._keeps_bodies:
            request.body = {}


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 2048


class _Connection(socketserver.StreamRequestHandler):
    """HTTP/1.1 with keep-alive. `http.server` would cost more than the clients being measured."""

    disable_nagle_algorithm = True

    def handle(self):
        self.provider = self.server.provider
        self.server.connections.add(self.connection)
        try:
            with suppress(ConnectionError):
                while line := self.rfile.readline():
                    self._serve(line.split()[1].decode(), self._read_body())
        finally:
            self.server.connections.discard(self.connection)

    def _read_body(self):
        length = 0
        while (line := self.rfile.readline()).strip():
            if line.lower().startswith(b"content-length:"):
                length = int(line.partition(b":")[2])
        body = self.rfile.read(length)
        if not line or len(body) < length:
            raise ConnectionAbortedError
        return body

    def _serve(self, path, body):
        if path == "/bill":
            totals = {"requests": len(self.provider.requests)}
            for name in ("bill_nano_usd", "input_tokens", "output_tokens", "peak_concurrency"):
                totals[name] = getattr(self.provider, name)
            self._send_json(200, totals)
            return
        request, wire = read_request(path, json.loads(body))
        try:
            self._answer(request, wire, self.provider.begin(request))
        except ConnectionError:
            request.closed_at = time.monotonic()
            raise
        finally:
            self.provider.end(request)

    def _answer(self, request, wire, reply):
        request.status, message = reply.status, reply.error_message
        if reply.max_output_tokens and (request.output_limit or 0) > reply.max_output_tokens:
            request.status, message = 400, wire.limit_error(reply.max_output_tokens)
        if request.status != 200:
            self._pause(reply.delay_seconds)
            self._finish_json(request, wire.error(request.status, message))
            return

        counted = request.prompt_tokens
        request.input_tokens = counted if reply.input_tokens is None else reply.input_tokens
        request.cache_read_tokens = min(reply.cache_read_tokens, request.input_tokens)
        tokens = _output_tokens(request, wire, reply)
        tool_calls = () if request.hit_limit else reply.tool_calls
        if request.stream:
            self._stream(request, wire, reply, tokens, tool_calls)
            return
        request.output_tokens = tokens * request.choices
        self._pause(reply.delay_seconds)
        if reply.drop:
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        text = _text(request, reply, tokens)
        self._finish_json(request, wire.whole(text, tool_calls, reply.sends_usage))

    def _stream(self, request, wire, reply, tokens, tool_calls):
        self._pause(reply.delay_seconds)
        self.connection.sendall(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
            b"transfer-encoding: chunked\r\n\r\n" + _framed(wire.opening())
        )
        pause_seconds = reply.chunk_seconds
        if pause_seconds is None:
            pause_seconds = _ENDLESS_CHUNK_SECONDS if reply.endless else 0
        for index, (text, text_tokens) in enumerate(_chunks(request, reply, tokens)):
            if index == reply.stall_after_chunks:
                break
            self._pause(pause_seconds if index else 0)
            request.output_tokens += text_tokens * request.choices
            self.connection.sendall(_framed(wire.chunk(text)))
        if reply.drop:
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        while reply.stall_after_chunks is not None:
            self._pause(_KEEP_ALIVE_SECONDS)
            self.connection.sendall(_framed(wire.keep_alive))
        request.output_tokens = tokens * request.choices
        closing = wire.closing(tool_calls, reply.sends_usage)
        self.provider.end(request)
        self.connection.sendall(_framed(closing) + b"0\r\n\r\n")

    def _pause(self, seconds):
        """Wait, and raise as soon as the client has gone: it sends nothing else in mid-reply."""
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        if poller.poll(seconds * 1000):
            raise ConnectionResetError

    def _finish_json(self, request, body):
        # Ended first, so that a client's next request never seems to overlap this one.
        self.provider.end(request)
        self._send_json(request.status, body)

    def _send_json(self, status, body):
        data = json.dumps(body).encode()
        head = (
            f"HTTP/1.1 {status} {'OK' if status == HTTPStatus.OK else 'Error'}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(data)}\r\n"
            "retry-after-ms: 1\r\n\r\n"
        )
        self.connection.sendall(head.encode() + data)


def _output_tokens(request, wire, reply):
    """The length of one choice; None for a stream with no end. Notes if the limit cut it."""
    if reply.endless:
        tokens = None if request.stream else 128_000
    elif reply.tokens is not None:
        tokens = reply.tokens
    elif reply.text is not None or reply.tool_calls:
        tokens = count_tokens(reply.text or "") + _TOOL_CALL_TOKENS * len(reply.tool_calls)
    else:
        tokens = wire.default_tokens
    limit = None if reply.ignores_limit else request.output_limit or reply.max_output_tokens
    request.hit_limit = limit is not None and (tokens is None or tokens > limit)
    return limit if request.hit_limit else tokens


def _text(request, reply, tokens):
    if reply.text is None:
        return "" if reply.tool_calls else prose(tokens)
    return " ".join(reply.text.split(" ")[:tokens]) if request.hit_limit else reply.text


def _chunks(request, reply, tokens):
    """Each chunk's text and tokens."""
    size = reply.chunk_tokens
    if tokens is None:
        for index in count():
            yield " " + prose(size, index % 30), size
    text = _text(request, reply, tokens)
    words = text.split(" ") if text else []
    for start in range(0, len(words), size):
        part = words[start : start + size]
        yield (" " if start else "") + " ".join(part), len(part)


def _framed(text):
    data = text.encode()
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


@pytest.fixture
def provider():
    with Provider() as server:
        yield server


def main():
    parser = argparse.ArgumentParser(description="Serve the loopback provider.")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--tokens", type=int, help="output tokens in each reply")
    parser.add_argument("--chunk-tokens", type=int, default=Reply.chunk_tokens)
    parser.add_argument("--delay-seconds", type=float, default=0)
    options = vars(parser.parse_args())
    with Provider(options.pop("port"), keeps_bodies=False) as server:
        server.always(Reply(**options))
        print(server.url, flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
