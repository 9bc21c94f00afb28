"""A program's link to its collector: the guard's fleet, with the threads that serve it."""

from __future__ import annotations

import _thread
import contextlib
import math
import os
import random
import secrets
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable

from spendfuse import faults
from spendfuse.guard.accounts import Account
from spendfuse.guard.calls import Call
from spendfuse.guard.guard import Guard
from spendfuse.link import endings
from spendfuse.link.delivery import Courier, UndeliveredError
from spendfuse.link.encoding import encode_hold, encode_span
from spendfuse.link.export import Exporter
from spendfuse.link.holder import Holder
from spendfuse.link.replay import write_off_all
from spendfuse.link.spool import Spool
from spendfuse.link.state import StatePoll
from spendfuse.link.threads import run_within, spawn
from spendfuse.rules.measures import Measure
from spendfuse.rules.model import Key, Rule
from spendfuse.settings import Settings
from spendfuse.wire.leases import Farewell, Recalls

EXIT_SECONDS = 1.7
WAITING_TICK_SECONDS = 0.01
IDLE_TICK_SECONDS = 1.0
FIRST_RETRY_SECONDS = 0.02
LONGEST_RETRY_SECONDS = 0.4


class Link:
    """Implements `Fleet`. In a forked child it starts over, with no credit and no spool."""

    def __init__(self, guard: Guard, settings: Settings) -> None:
        self._guard = guard
        self._settings = settings
        self._started = self._closed = False
        self._begin_process()
        _links.add(self)

    def start(self) -> None:
        self._started = True
        self._poll.start()
        self._start_threads()
        endings.watch(self)

    def account(self, rule: Rule, key: Key, measure: Measure) -> Account:
        return self._holder.account(rule, key, measure)

    def ask(self) -> None:
        if not self._holder.in_use:
            self._first_use()
        self._woken.set()

    def unreachable_seconds(self) -> float:
        if self._closed:
            return math.inf
        since = self._holder.failing_since
        return 0 if since is None else self._holder.now() - since

    def sending(self, call: Call) -> None:
        if not self._holder.in_use:
            self._first_use()
        self._spool.hold(call.span_id, encode_hold(call, time.time_ns()))

    def finished(self, call: Call) -> None:
        if not self._holder.in_use:
            self._first_use()
        self._spool.add(call.span_id, encode_span(call))

    def flush(self, timeout_seconds: float) -> bool:
        deadline, flushed = time.monotonic() + timeout_seconds, threading.Event()

        def keep_trying() -> None:
            while not _attempt(lambda: self._exporter.flush(deadline)):
                if time.monotonic() + LONGEST_RETRY_SECONDS > deadline:
                    return
                time.sleep(LONGEST_RETRY_SECONDS)
            flushed.set()

        run_within(timeout_seconds, "flush", keep_trying)
        return flushed.is_set()

    def close(self) -> None:
        """Deliver the spool and return all credit. What there is no time for stays on disk."""
        if self._closed:
            return
        self._closed = True
        endings.unwatch(self)
        run_within(EXIT_SECONDS, "exit", self._leave)
        if not self._spool.is_on_disk:
            lost = self._spool.added_calls - self._spool.done_calls
            faults.warn_once("lost", f"{lost} calls could be neither sent nor saved at exit")

    def is_busy(self) -> bool:
        free = threading.Event()

        def take_locks() -> None:
            with self._guard.lock, self._spool.lock:
                free.set()

        run_within(0.02, "exit", take_locks)
        return not free.is_set()

    def _begin_process(self) -> None:
        guard, holder_id = self._guard, secrets.token_hex(8)
        self._threads_claim, self._use_claim = threading.Lock(), threading.Lock()
        self._woken = threading.Event()
        self._spool = Spool(self._settings.spool / holder_id)
        self._exporter = Exporter(self._settings, self._spool)
        self._holder = Holder(
            holder_id,
            now=guard.clock.monotonic,
            epoch_seconds=guard.clock.time,
            waiters=guard.waiters,
            review=guard.review,
            wake=self._woken.set,
            on_kept=self._spool.keep,
            offline="allow" if self._settings.offline_allow else "block",
        )
        self._poll = StatePoll(guard, self._settings, self._recall, holder_id)

    def _begin_child(self) -> None:
        self._spool.let_go()
        self._begin_process()
        # At once: a worker that idles until its first call must still have heard of every kill.
        if self._started and not self._closed:
            # Unlike `Thread.start` this doesn't wait. Under gevent, waiting would run the parent's
            # greenlets in a child that is about to `exec`.
            _thread.start_new_thread(faults.contained("starting to listen")(self._poll.start), ())

    def _first_use(self) -> None:
        self._holder.in_use = True
        self._woken.set()
        if self._use_claim.acquire(blocking=False) and not self._closed:
            self._start_threads()
            endings.serve_this_process()
            endings.at_child_return(self._end_child)

    def _start_threads(self) -> None:
        if self._threads_claim.acquire(blocking=False):
            spawn("export", self._exporter.run)
            spawn("leases", self._keep_leases)

    def _end_child(self) -> None:
        others = set(threading.enumerate()) - {threading.current_thread()}
        if all(thread.daemon for thread in others):
            self.close()
        else:
            self.flush(EXIT_SECONDS)  # those threads may still make calls

    def _recall(self, recalls: Recalls) -> None:
        with self._guard.lock:
            self._holder.recall(recalls)

    def _keep_leases(self) -> None:
        jitter, retry_seconds = random.Random(), FIRST_RETRY_SECONDS
        holder = self._holder  # gevent's threads outlive a fork, and must not serve the child
        with contextlib.closing(Courier(self._settings)) as courier:
            while not self._closed and holder is self._holder:
                try:
                    self._exchange(holder, courier)
                    retry_seconds = FIRST_RETRY_SECONDS
                    continue
                except UndeliveredError:
                    pass
                except Exception:
                    faults.report("leasing credit")
                with self._guard.lock:
                    holder.fail()
                self._pause_offline(retry_seconds * jitter.uniform(0.5, 1))
                retry_seconds = min(2 * retry_seconds, LONGEST_RETRY_SECONDS)

    def _pause_offline(self, seconds: float) -> None:
        """Calls that can be judged without the collector don't wait for the next attempt."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and self._woken.wait(left):
            with self._guard.lock:
                self._woken.clear()
                self._holder.answer_offline()
            time.sleep(0.001)  # a review may wake this thread again

    def _exchange(self, holder: Holder, courier: Courier) -> None:
        """Send one message and adopt its reply, or wait until there may be one to send."""
        self._woken.clear()
        with self._guard.lock:
            message = None if self._closed else holder.message(self._spool.dropped_calls)
            waiting = len(self._guard.waiters())
        if message is None:
            # Looking over a long queue takes time from the calls that would shorten it.
            tick_seconds = WAITING_TICK_SECONDS * (1 + waiting / 20)
            self._woken.wait(min(tick_seconds if waiting else math.inf, IDLE_TICK_SECONDS))
            return
        self._spool.open()
        reply = courier.exchange(message)
        with self._guard.lock:
            holder.receive(reply)

    def _leave(self) -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        self._poll.close()
        with self._guard.lock, self._spool.lock:
            unsettled = Counter(self._holder.stop())
            spans, kept, charged = write_off_all(self._spool.unfinished())
            # A call that was admitted a moment ago is in `unsettled`, but not yet in the spool.
            kept |= unsettled - charged
            for lease_number, total in kept.items():
                self._spool.keep(lease_number, total)
            for span_id, span in spans.items():
                self._spool.write_off(span_id, span)
        self._woken.set()
        if not self._threads_claim.locked():
            return  # a forked child that made no call
        farewell = None
        if self._holder.seq or self._spool.dropped_calls:
            farewell = Farewell(holder=self._holder.id, kept=list(kept.items()))
        # Twice, in case the first meets a connection that the other side has just closed.
        any(_attempt(lambda: self._exporter.leave(farewell, deadline)) for _ in range(2))


def _attempt(deliver: Callable[[], None]) -> bool:
    try:
        deliver()
    except UndeliveredError:
        return False
    return True


def _begin_child() -> None:
    for link in list(_links):
        try:
            link._begin_child()
        except Exception:
            faults.report("starting over in a forked child")


_links: weakref.WeakSet[Link] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_child)  # runs after the guard's, imported above
