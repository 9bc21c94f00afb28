import contextlib
import queue
import secrets

import pytest

from spendfuse.guard.guard import Guard
from spendfuse.link.state import StatePoll
from spendfuse.settings import Settings
from tests.support.collector import TOKENS, wait_until


class Listener:
    """A real guard and its long poll, as one process has them."""

    def __init__(self, url, home, token):
        self.guard = Guard()
        self.recalls = queue.SimpleQueue()
        self.settings = Settings(home, url=url, app_token=token)
        self.poll = StatePoll(self.guard, self.settings, self.recalls.put, secrets.token_hex(8))

    @property
    def kill_ids(self):
        return [kill.id for kill in self.guard.kills]

    @property
    def rule_names(self):
        return [rule.name for rule in self.guard.rules.rules]

    def stops(self, run_id="run", **labels):
        return any(kill.hits(labels, run_id) for kill in self.guard.kills)


@pytest.fixture
def listen(tmp_path):
    with contextlib.ExitStack() as polls:

        def start(url, token=TOKENS["app"], wait=True, home=tmp_path):
            listener = Listener(url, home, token)
            listener.poll.start()
            polls.callback(listener.poll.close)
            if wait:
                wait_until(lambda: listener.guard.rules_known, what="the first state")
            return listener

        yield start
