"""Keeps the rules in force the same on every replica, and up with the files that they have.

A file that is new or was just edited wins. A replica that starts with a file which has been
replaced before (an old one, restarted in mid-deploy) follows the rules in force for as long as
another replica has them, and brings its own back only then (a rollback).
"""

import asyncio
import hashlib
import json
import logging
import time
from collections import deque
from pathlib import Path
from typing import Literal

from sqlalchemy import Connection

from spendfuse.rules.loader import load_rules
from spendfuse.rules.model import RuleSet
from spendfuse.rules.problems import RulesError
from spendfuse_collector.budgets.recounting import adopt_limits, recount
from spendfuse_collector.service import Collector
from spendfuse_collector.store.actions import log_action
from spendfuse_collector.store.dialect import now_epoch_seconds
from spendfuse_collector.store.fleet import next_version
from spendfuse_collector.store.rule_sets import (
    Command,
    StoredRules,
    lock_rule_sets,
    mark_seen,
    read_rule_sets,
    write_rule_set,
)

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 3.0
ABANDONED_SECONDS = 20.0
_SPREAD_SECONDS = 1.0  # by which ingest has committed what it began under the old rules
_MOST_REPLACED = 50

Occasion = Literal["start", "edit", "abandoned"]
_Stamp = tuple[int, int, int, int] | None


def stored_rules(conn: Connection) -> RuleSet:
    """The rules of a running `serve`, else those last put in force. Without receivers."""
    sets = read_rule_sets(conn)
    served = sets.get("serve")
    if served and not served.stopped and _is_held(served, now_epoch_seconds(conn)):
        return RuleSet.from_wire(served.rules)
    return _newest(sets)


def _is_held(stored: StoredRules, now: float) -> bool:
    return now - stored.seen_at < ABANDONED_SECONDS


def _newest(sets: dict[Command, StoredRules]) -> RuleSet:
    newest = next(reversed(sets.values()), None)
    return RuleSet.from_wire(newest.rules) if newest else RuleSet()


def digest_of(rules: RuleSet) -> str:
    return hashlib.sha256(json.dumps(rules.to_wire(), sort_keys=True).encode()).hexdigest()[:12]


def to_replace(
    conn: Connection, command: Command, rules: RuleSet, occasion: Occasion
) -> RuleSet | None:
    """The rules by which accounts were last kept; None if a replica's own must yield."""
    sets, digest = read_rule_sets(conn), digest_of(rules)
    current = sets.get(command)
    if current and current.digest != digest and command == "serve" and occasion != "edit":
        is_held = _is_held(current, now_epoch_seconds(conn))
        if is_held and digest in current.replaced and not (occasion == "start" and current.stopped):
            return None
    return _newest(sets)


def offer(conn: Connection, command: Command, rules: RuleSet, occasion: Occasion) -> bool:
    """Put a replica's rules in force. False if they must yield."""
    lock_rule_sets(conn)
    if (previous := to_replace(conn, command, rules, occasion)) is None:
        return False
    adopt_limits(conn, previous, rules)
    current = read_rule_sets(conn).get(command)
    digest, now = digest_of(rules), now_epoch_seconds(conn)
    changed = current is None or current.digest != digest
    replaced = current.replaced if current else []
    if current and changed:
        replaced = [*replaced, current.digest][-_MOST_REPLACED:]
    version = next_version(conn)
    write_rule_set(
        conn, StoredRules(command, digest, rules.to_wire(), version, replaced, now, stopped=False)
    )
    if changed and command == "serve":
        names = ", ".join(rule.name for rule in rules.rules) or "no rules"
        log_action(conn, "rules", names, reason=_REASONS[occasion], origin="file", detail=digest)
    return True


_REASONS: dict[Occasion, str] = {
    "start": "a collector started with them",
    "edit": "the file was edited",
    "abandoned": "no collector has the newer file any more",
}


class LiveRules:
    """One replica's part in it."""

    def __init__(self, collector: Collector) -> None:
        # Under `run` the command's own file holds, whatever else uses the database.
        self.command: Command = "serve"
        self.problem: str | None = None  # why the file as it now is was not taken
        self._collector = collector
        self._own: RuleSet | None = None
        self._read_stamp: _Stamp = None
        self._last_stamp: _Stamp = None
        self._outvoted_checks = 0
        self._followed = False
        self._recounts: deque[tuple[float, RuleSet]] = deque()

    async def start(self) -> None:
        """Raises RulesError if the file has mistakes."""
        collector = self._collector
        if collector.rules_path:
            self._read_stamp = self._last_stamp = _stamp(collector.rules_path)
            own = load_rules(collector.rules_path)
            if not own.rules:
                logger.warning("%s has no rules, so nothing is limited", collector.rules_path)
            if not await self._offer(own, "start"):
                logger.warning(
                    "another collector has newer rules than %s; they stay in force while it runs",
                    collector.rules_path,
                )
        else:
            await collector.db.write(next_version)  # the first makes the key for prompt hashes

    def follow(self, sets: dict[Command, StoredRules]) -> None:
        """Make `collector.rules` the rules in force."""
        own, before = self._own or RuleSet(), self._collector.rules
        stored = sets.get("serve") or sets.get("run")
        if self.command == "run" or stored is None or stored.digest == digest_of(own):
            self._collector.rules = own
        else:
            shared = RuleSet.from_wire(stored.rules)
            self._collector.rules = shared.model_copy(update={"receivers": own.receivers})
        if self._followed and before.rules != self._collector.rules.rules:
            self._recounts.append((time.monotonic() + _SPREAD_SECONDS, before))
        self._followed = True

    async def check_file(self) -> None:
        """Take an edit once the file has stayed the same for two checks: it may be mid-write."""
        path = self._collector.rules_path
        if path is None:
            return
        stamp, before = _stamp(path), self._last_stamp
        self._last_stamp = stamp
        if stamp != before or stamp == self._read_stamp:
            return
        try:
            rules = await asyncio.to_thread(load_rules, path)
        except RulesError as error:
            self._reject(str(error))
        else:
            if _stamp(path) != stamp:
                return
            if stamp and not stamp[0]:
                self._reject(f"{path}: the file is empty; to remove every rule, write `rules: []`")
            elif rules != self._own:
                await self._offer(rules, "edit")
                logger.info("took the edited rules of %s", path)
            else:
                self.problem = None
        self._read_stamp = stamp

    async def heartbeat(self) -> None:
        if self._own is None or self.command == "run":
            return
        # Counted in checks that succeed: after an outage of the database everyone looks silent.
        checks, self._outvoted_checks = self._outvoted_checks + 1, 0
        if await self._collector.db.write(mark_seen, digest_of(self._own)):
            return
        if checks * HEARTBEAT_SECONDS >= ABANDONED_SECONDS:
            await self._put_in_force(self._own, "abandoned")
        self._outvoted_checks = checks

    async def recount(self) -> None:
        """Count again after a change: until it had heard of it, this replica used the old rules."""
        collector = self._collector
        while self._recounts and self._recounts[0][0] <= time.monotonic():
            await recount(collector.db, self._recounts[0][1], collector.rules)
            await collector.db.write(adopt_limits, self._recounts[0][1], collector.rules)
            self._recounts.popleft()

    async def stop(self) -> None:
        if self._own is not None and self.command == "serve":
            await self._collector.db.write(mark_seen, digest_of(self._own), stopped=True)

    async def _offer(self, rules: RuleSet, occasion: Occasion) -> bool:
        in_force = await self._put_in_force(rules, occasion)
        self.problem = None
        for name, receiver in rules.receivers.items():
            if unset := receiver.unset_variables():
                logger.warning("receiver %s gets no alerts: set %s", name, ", ".join(unset))
        return in_force

    async def _put_in_force(self, rules: RuleSet, occasion: Occasion) -> bool:
        db = self._collector.db
        # Counted first, so that no call is admitted on an account that still looks empty.
        if (previous := await db.read(to_replace, self.command, rules, occasion)) is not None:
            await recount(db, previous, rules)
        # Set first: the feed may read the new version before this task runs again.
        before, self._own = self._own, rules
        try:
            return await db.write(offer, self.command, rules, occasion)
        except BaseException:
            self._own = before
            raise

    def _reject(self, problem: str) -> None:
        self.problem = problem
        logger.error("the edited rules were not taken, and the old ones stay:\n%s", problem)


def _stamp(path: Path) -> _Stamp:
    """Follows links, as Kubernetes swaps one to update a ConfigMap."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
