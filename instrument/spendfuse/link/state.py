"""Listens for the collector's rules, kills and recalls, and remembers them for outages."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from random import Random
from typing import TYPE_CHECKING

import httpx2
from pydantic import ValidationError

from spendfuse import faults
from spendfuse.link.connection import connect, explain_refusal
from spendfuse.link.threads import spawn
from spendfuse.rules.model import RuleSet
from spendfuse.rules.problems import RulesError
from spendfuse.settings import Settings, write_private
from spendfuse.wire.leases import Recalls
from spendfuse.wire.state import HOLD_SECONDS, STATE_PATH, State

if TYPE_CHECKING:
    from spendfuse.guard.guard import Guard

# Well under the time for which a call waits for rules, so that the last known ones come in time.
ANSWER_SECONDS = 3.0
FIRST_RETRY_SECONDS = 0.05
LONGEST_RETRY_SECONDS = 2.0


class StatePoll:
    """One process's long poll. A forked child makes a new one."""

    def __init__(
        self,
        guard: Guard,
        settings: Settings,
        on_recall: Callable[[Recalls], None],
        process_id: str,
    ) -> None:
        self._guard = guard
        self._settings = settings
        self._on_recall = on_recall
        self._process_id = process_id
        self._closed = threading.Event()
        self._applied: State | None = None
        self._seen = ""
        self._pid = os.getpid()

    def start(self) -> None:
        # Made here, since it imports modules: a fork while a thread imports leaves them locked.
        client = connect(self._settings)
        spawn("state", lambda: self._listen(client))

    def close(self) -> None:
        self._closed.set()

    def _is_over(self) -> bool:
        return self._closed.is_set() or self._pid != os.getpid()  # gevent's threads outlive a fork

    def _listen(self, client: httpx2.Client) -> None:
        retry_seconds = FIRST_RETRY_SECONDS
        with client:
            while not self._is_over():
                try:
                    if self._poll(client):
                        retry_seconds = FIRST_RETRY_SECONDS
                        continue
                    self._go_on_alone()
                except Exception:
                    faults.report("listening for rules and kills")
                self._seen = ""
                # Spread out, so that a restarted collector isn't met by the whole fleet at once.
                self._closed.wait(retry_seconds * Random().uniform(0.5, 1))
                retry_seconds = min(retry_seconds * 2, LONGEST_RETRY_SECONDS)

    def _poll(self, client: httpx2.Client) -> bool:
        """Wait for one answer and apply it. False if there was no usable one."""
        try:
            response = client.get(
                STATE_PATH,
                params={
                    "process": self._process_id,
                    "service": self._settings.service,
                    "applied": self._applied.version if self._applied else 0,
                    "seen": self._seen,
                },
                timeout=httpx2.Timeout(
                    ANSWER_SECONDS, read=ANSWER_SECONDS + (HOLD_SECONDS if self._seen else 0)
                ),
            )
        except httpx2.RequestError as error:
            if self._applied is None and not self._is_over():
                self._warn(f"can't be reached ({type(error).__name__}); trying again")
            return False
        if response.status_code == 204 or self._is_over():
            return True
        if response.status_code != 200:
            if problem := explain_refusal(response):
                self._warn(problem)
            return False
        try:
            state, before = State.model_validate_json(response.content), self._applied
            self._apply(state)
        except (ValidationError, RulesError):
            self._warn("sent what this version of Spendfuse can't read; check the URL, or upgrade")
            return False
        self._seen = response.headers.get("etag", "").removeprefix("W/").strip('"')
        self._on_recall(state.recalls)
        if before is None or (before.rules, before.kills) != (state.rules, state.kills):
            self._remember(response.content)
        return bool(self._seen)

    def _apply(self, state: State) -> None:
        before = self._applied
        # Kills go first: calls that were waiting for rules leave as soon as they have them.
        if before is None or before.kills != state.kills:
            self._guard.set_kills(state.kills)
        if before is None or (before.rules, before.hash_key) != (state.rules, state.hash_key):
            self._guard.set_rules(RuleSet.from_wire(state.rules), bytes.fromhex(state.hash_key))
        self._applied = state

    def _go_on_alone(self) -> None:
        """Use what was last known, and end the kills whose time is up, as the collector would."""
        try:
            state = self._applied or State.model_validate_json(
                self._settings.last_known.read_bytes()
            )
            if not self._is_over():
                self._apply(state.without_expired_kills())
        except (OSError, ValidationError, RulesError):
            pass  # Nothing usable is known, which the guard says when it refuses a call.

    def _remember(self, content: bytes) -> None:
        try:
            write_private(self._settings.last_known, content)
        except OSError as error:
            # The spool's topic too: one warning covers a state folder that can't be written.
            faults.warn_once(
                "state folder",
                f"can't write in {self._settings.home} ({error.strerror}); rules and spend are "
                "kept in memory only. Set SPENDFUSE_HOME to a folder that can be written",
            )

    def _warn(self, problem: str) -> None:
        faults.warn_once(problem, f"the collector at {self._settings.url} {problem}")
