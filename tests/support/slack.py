"""A stand-in for Slack on loopback: webhooks, button presses and Socket Mode.

It refuses a message that breaks Slack's limits, as Slack does. Any path takes a POST, so it also
stands in for a plain webhook receiver.
"""

import hashlib
import hmac
import itertools
import json
import queue
import threading
import time
import uuid
from collections import defaultdict, deque
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

WEBHOOK_SECRET_PART = "s3cretXXXXwebhookXXXXpart"
WEBHOOK_PATH = f"/services/T000/B000/{WEBHOOK_SECRET_PART}"
SIGNING_SECRET = "test-signing-secret"
APP_TOKEN = "xapp-1-test-app-token"


@dataclass
class Post:
    path: str
    headers: dict
    raw: bytes
    at: float  # time.monotonic()

    @property
    def body(self):
        return json.loads(self.raw)

    @property
    def text(self):
        """All that a reader sees, as Slack's markup."""
        return "\n".join(node["text"] for node in _nodes(self.body) if _is_text(node))

    @property
    def buttons(self):
        return [node for node in _nodes(self.body) if node.get("type") == "button"]

    def button(self, label):
        return next(b for b in self.buttons if b["text"]["text"].startswith(label))


class Slack:
    """`webhook_url` takes messages; `wait_for(n)` returns them once there are that many."""

    def __init__(self):
        self.attempts = []  # every POST, failed ones too
        self.invalid = []  # why messages were refused
        self.sockets = []
        self._accepted = defaultdict(list)
        self._faults = defaultdict(deque)
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._acks = queue.Queue()
        self._socket_server = None
        self._press_numbers = itertools.count()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.slack = self
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        self.origin = f"http://127.0.0.1:{self._server.server_port}"
        self.webhook_url = self.origin + WEBHOOK_PATH

    def close(self):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
        if self._socket_server:
            self._socket_server.shutdown()

    @property
    def messages(self):
        return self.received(WEBHOOK_PATH)

    def received(self, path):
        with self._changed:
            return list(self._accepted[path])

    def wait_for(self, count=1, path=WEBHOOK_PATH, timeout=30):
        self.wait_until(lambda: len(self._accepted[path]) >= count, timeout)
        return self.received(path)

    def wait_for_text(self, text, path=WEBHOOK_PATH, timeout=30):
        return self.wait_until(
            lambda: next((post for post in self._accepted[path] if text in post.text), None),
            timeout,
        )

    def wait_until(self, condition, timeout=30):
        with self._changed:
            result = self._changed.wait_for(condition, timeout)
        assert result, f"Slack got {[post.raw[:200] for post in self.attempts]}; {self.invalid}"
        return result

    def fail(self, *faults, path=WEBHOOK_PATH, retry_after="1", body="error"):
        """Answer the next POSTs so: a status, "drop" (no answer) or "hang"."""
        self._faults[path].extend((fault, retry_after, body) for fault in faults)

    def press(self, message, label, user="U0LISTED", name="oncall"):
        """What Slack sends when a button is pressed. Replies go to the path /response."""
        button = message.button(label)
        number = next(self._press_numbers)
        return {
            "type": "block_actions",
            "user": {"id": user, "username": name, "name": name},
            "trigger_id": f"{number}.{uuid.uuid4().hex}",
            "message": {"ts": f"{message.at:.6f}", **message.body},
            "response_url": f"{self.origin}/response",
            "actions": [{**button, "action_ts": f"{time.time():.6f}"}],
        }

    def signed(self, payload, secret=SIGNING_SECRET, age_seconds=0):
        """Keyword arguments for an HTTP client's `post`."""
        body = urlencode({"payload": json.dumps(payload)})
        timestamp = str(int(time.time() - age_seconds))
        digest = hmac.new(secret.encode(), f"v0:{timestamp}:{body}".encode(), hashlib.sha256)
        headers = {
            "content-type": "application/x-www-form-urlencoded",
            "x-slack-request-timestamp": timestamp,
            "x-slack-signature": f"v0={digest.hexdigest()}",
        }
        return {"content": body, "headers": headers}

    def send_by_socket(self, payload):
        """Send a press over the newest Socket Mode connection, and wait until it is taken."""
        self.wait_until(lambda: self.sockets)
        envelope = {"type": "interactive", "envelope_id": uuid.uuid4().hex, "payload": payload}
        self.sockets[-1].send(json.dumps(envelope))
        assert self._acks.get(timeout=30)["envelope_id"] == envelope["envelope_id"]

    def _serve_socket(self, socket):
        socket.send(json.dumps({"type": "hello"}))
        with self._changed:
            self.sockets.append(socket)
            self._changed.notify_all()
        try:
            for message in socket:
                self._acks.put(json.loads(message))
        except ConnectionClosed:
            pass
        finally:
            with self._changed:
                self.sockets.remove(socket)
                self._changed.notify_all()

    def _open_socket(self, post):
        if post.headers.get("authorization") != f"Bearer {APP_TOKEN}":
            return {"ok": False, "error": "invalid_auth"}
        if self._socket_server is None:
            self._socket_server = serve(self._serve_socket, "127.0.0.1", 0, close_timeout=0.1)
            threading.Thread(target=self._socket_server.serve_forever, daemon=True).start()
        port = self._socket_server.socket.getsockname()[1]
        return {"ok": True, "url": f"ws://127.0.0.1:{port}/link/?ticket={WEBHOOK_SECRET_PART}"}

    def _answer(self, post):
        with self._changed:
            self.attempts.append(post)
            self._changed.notify_all()
            if self._faults[post.path]:
                return self._faults[post.path].popleft()
            if post.path == "/api/apps.connections.open":
                return 200, None, json.dumps(self._open_socket(post))
            if "webhook-id" not in post.headers and (problems := broken_limits(post.body)):
                self.invalid.extend(problems)
                return 400, None, "invalid_blocks"
            self._accepted[post.path].append(post)
            return 200, None, "ok"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        slack = self.server.slack
        raw = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        status, retry_after, body = slack._answer(Post(self.path, headers, raw, time.monotonic()))
        if status == "hang":
            slack._closing.wait()
        if status in ("drop", "hang"):
            return
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", retry_after)
        self.send_header("Content-Length", str(len(body.encode())))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


def broken_limits(message):
    """The limits of Slack's Block Kit that a message breaks."""
    problems = []

    def check(name, size, most):
        if not 1 <= size <= most:
            problems.append(f"{name}: {size} is not within 1 to {most}")

    check("text", len(message.get("text", "")), 4000)
    if "blocks" in message:
        check("blocks", len(message["blocks"]), 50)
    for node in _nodes(message):
        match node.get("type"):
            case "header":
                check("header", len(node["text"]["text"]), 150)
            case "section" if "fields" in node:
                check("fields", len(node["fields"]), 10)
                for field in node["fields"]:
                    check("field", len(field["text"]), 2000)
            case "context":
                check("context elements", len(node["elements"]), 10)
            case "actions":
                check("buttons", len(node["elements"]), 25)
                ids = [button["action_id"] for button in node["elements"]]
                check("buttons with one action_id", len(ids) - len(set(ids)) + 1, 1)
            case "mrkdwn" | "plain_text":
                check("text object", len(node["text"]), 3000)
            case "button":
                check("button", len(node["text"]["text"]), 75)
                check("button value", len(node["value"]), 2000)
        if "confirm" in node and "deny" in node:
            check("confirmation title", len(node["title"]["text"]), 100)
            check("confirmation", len(node["text"]["text"]), 300)
    return problems


def _nodes(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _nodes(item)


def _is_text(node):
    return isinstance(node.get("text"), str)


@pytest.fixture
def slack():
    stand_in = Slack()
    yield stand_in
    stand_in.close()
    assert not stand_in.invalid
