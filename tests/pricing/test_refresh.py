"""Prices are downloaded only by those who ask."""

import json
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

PROGRAM = """
import sys, threading, time

def closed_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo") and "127.0.0.1" not in str(arguments):
        print("tried the network")
        raise OSError

sys.addaudithook(closed_network)
from spendfuse.pricing.book import PriceBook
from spendfuse.rules.model import RuleSet

book = PriceBook(RuleSet())
rate = lambda: book.rates("openai", "gpt-4o", None, 1).output_nano
deadline = time.monotonic() + 60
while rate() != float(sys.argv[1]) and time.monotonic() < deadline:
    time.sleep(0.02)
print(rate(), threading.active_count() - 1)
"""


def output_rate_and_threads(setting, awaited_rate):
    environment = os.environ | {"SPENDFUSE_REFRESH_PRICES": setting, "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-c", PROGRAM, str(awaited_rate)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


@pytest.fixture
def mirror(tmp_path):
    model = {
        "id": "gpt-4o",
        "match": {"equals": "gpt-4o"},
        "prices": {"input_mtok": 1, "output_mtok": 7},
    }
    providers = [{"id": "openai", "name": "OpenAI", "api_pattern": "x", "models": [model]}]
    (tmp_path / "prices.json").write_text(json.dumps(providers))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/prices.json"
        server.shutdown()


def test_nothing_is_downloaded_unasked():
    assert output_rate_and_threads("", 10_000).stdout == "10000.0 0\n"


def test_refreshed_prices_replace_those_already_looked_up(mirror):
    assert output_rate_and_threads(mirror, 7000).stdout == "7000.0 1\n"
