"""Waits for a ticket's turn, in a thread or a task, but never on the caller's own money."""

from __future__ import annotations

import asyncio
import contextlib
import threading

from spendfuse import faults
from spendfuse.guard import refusals
from spendfuse.guard.guard import Guard
from spendfuse.guard.tickets import Ticket

_TICK_SECONDS = 0.2


def admit(guard: Guard, ticket: Ticket) -> None:
    """Return once the ticket is granted. Raises BudgetExceeded."""
    ticket.thread, ticket.is_async = threading.get_ident(), False
    guard.enter(ticket)
    if not ticket.granted and ticket.stop is None:
        woken = threading.Event()
        ticket.wake = woken.set
        with _Wait(guard, ticket) as wait:
            while not ticket.decided:
                woken.wait(_TICK_SECONDS)
                wait.look()
    _raise_stop(ticket)


async def aadmit(guard: Guard, ticket: Ticket) -> None:
    ticket.thread, ticket.is_async = threading.get_ident(), True
    guard.enter(ticket)
    if not ticket.granted and ticket.stop is None:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # its loop has been closed
                loop.call_soon_threadsafe(woken.set)

        ticket.wake = wake
        with _Wait(guard, ticket) as wait:
            while not ticket.decided:
                timer = loop.call_later(_TICK_SECONDS, woken.set)
                await woken.wait()
                timer.cancel()
                woken.clear()
                wait.look()
    _raise_stop(ticket)


def _raise_stop(ticket: Ticket) -> None:
    if ticket.stop is not None and not ticket.only_stale:
        raise ticket.stop.copy()


class _Wait:
    """One wait, and the calls in flight that may be unable to end while it lasts."""

    def __init__(self, guard: Guard, ticket: Ticket) -> None:
        self._guard = guard
        self._ticket = ticket
        self._paused: dict[Ticket, int] = {}

    def __enter__(self) -> _Wait:
        guard, ticket = self._guard, self._ticket
        with guard.lock:
            self._paused = {
                flight: flight.paused_at
                for flight in guard.flights
                if flight.paused_at and not flight.is_orphan() and _same_reader(ticket, flight)
            }
        if not ticket.is_async and asyncio._get_running_loop() is not None:
            # This wait blocks an event loop, and with it the loop's calls, in flight or in line.
            ticket.jumps_queue = True
            guard.tick(ticket)
            self._refuse_if_held_by(
                [f for f in list(guard.flights) if f.is_async and f.thread == ticket.thread]
            )
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._ticket.wake = None
        if error_type is not None:
            self._guard.leave(self._ticket)

    def look(self) -> None:
        ticket = self._ticket
        if ticket.decided:
            return
        # A stream that hasn't moved for a whole tick is waiting for this very caller.
        stuck = [flight for flight, at in self._paused.items() if flight.paused_at == at]
        self._paused = {}
        ticket.jumps_queue |= bool(stuck)
        self._guard.tick(ticket)
        self._refuse_if_held_by(stuck)
        if not ticket.decided and ticket.output_limit > 8192:
            for claim, account in ticket.short:
                if account.held and claim.rule.action != "wait":
                    name = refusals.account_name(claim)
                    advice = f"a call waits for money that others hold. {refusals.SMALLER_HOLDS}"
                    faults.warn_once("first wait", f"{name}: {advice}")

    def _refuse_if_held_by(self, stuck: list[Ticket]) -> None:
        guard, ticket = self._guard, self._ticket
        with guard.lock:
            amounts = {need.account: need.amount for need in ticket.needs}
            for claim, account in ticket.short:
                if ticket.decided or (account.shared and not ticket.answered):
                    continue
                own = sum(held for f in stuck for _, other, held in f.holds if other is account)
                if own and account.unspent(claim.limit) - own < amounts[account]:
                    guard.turn_away(ticket, refusals.busy(claim, account, waits_on_itself=True))


def _same_reader(ticket: Ticket, stream: Ticket) -> bool:
    """Whether the thread or task that reads the stream is the one that is making the call."""
    ours, theirs = set(ticket.steps()), set(stream.steps())
    # Steps that both lie in say nothing: parallel branches share those too.
    readers = {step.owner for step in theirs - ours}
    callers = {owner for step in ours - theirs for owner in (step.owner, step.on_behalf_of)}
    return not readers.isdisjoint(callers | {ticket.thread})
