"""The one admission path: every call is admitted, held and settled here.

Nothing in it waits, so it can be driven on a made-up clock with no threads:

    ticket = Ticket(guard.plan("chat", labels), Run(clock.monotonic()), demand)
    guard.enter(ticket)        # then `ticket.granted`, `ticket.stop`, or neither yet
    guard.tick(ticket)         # as time passes, for one that waits
    guard.settle(ticket, cost)
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol

from spendfuse.errors import BudgetExceeded
from spendfuse.guard import refusals, runaways
from spendfuse.guard.accounts import Account
from spendfuse.guard.books import Books
from spendfuse.guard.calls import Amounts
from spendfuse.guard.demand import LEAST_OUTPUT_TOKENS, Bound, Demand
from spendfuse.guard.fleet import Fleet
from spendfuse.guard.judge import Charges, check_size, judge, judge_question, waits_for_window
from spendfuse.guard.lines import Lines
from spendfuse.guard.plans import Plan
from spendfuse.guard.tickets import Ticket
from spendfuse.guard.watchdog import Watchdog
from spendfuse.rules.measures import Measure
from spendfuse.rules.model import RuleSet
from spendfuse.wire.kills import Kill

# How long a call waits for a collector that doesn't answer: enough for it to restart.
OFFLINE_SECONDS = 10.0
NOTHING: Amounts = (0, 0, 0, 0, 0)
_MOST_PLANS = 4096


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def time(self) -> float: ...


class Guard:
    def __init__(self, fleet: Fleet | None = None, clock: Clock = time) -> None:
        self.fleet = fleet
        self.clock = clock
        self.rules = RuleSet()
        self.rules_known = False
        self.hash_key = os.urandom(16)
        self.kills: Sequence[Kill] = ()
        self.on_rules: Callable[[RuleSet], None] | None = None
        self.on_kills: Callable[[Sequence[Kill]], None] | None = None
        self.flights: dict[Ticket, None] = {}
        self._version = 0
        self._plans: dict[Hashable, Plan] = {}
        self._least_nano_usd = 0
        self._begin_process()
        _guards.add(self)

    def set_rules(self, rules: RuleSet, hash_key: bytes | None = None) -> None:
        with self.lock:
            self.rules, self.hash_key = rules, hash_key or self.hash_key
            self._replan()
            if self.on_rules is not None:
                self.on_rules(rules)
            self.rules_known = True

    def set_kills(self, kills: Sequence[Kill]) -> None:
        """Refuse what they match from now on, and break off what is in flight."""
        with self.lock:
            known = {kill.id for kill in self.kills}
            new = [kill for kill in kills if kill.id not in known]
            self.kills = tuple(kills)
            self._replan()
            hit = {
                ticket: kill
                for kill in new
                for ticket in self.flights
                if kill.hits(ticket.labels, ticket.run.id)
            }
            for ticket, kill in hit.items():
                ticket.run.latch = ticket.run.latch or refusals.killed(kill)
        for ticket, kill in hit.items():
            if interrupt := ticket.interrupt:
                interrupt(refusals.killed(kill))
        if self.on_kills is not None:
            self.on_kills(kills)

    def plan(self, operation: str, labels: Mapping[str, str]) -> Plan:
        plans, version = self._plans, self._version
        key = (operation, *labels.items())
        plan = plans.get(key)
        if plan is None or plan.version != version:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            plan = plans[key] = Plan(self.rules, self.kills, operation, labels, version)
        return plan

    def enter(self, ticket: Ticket) -> None:
        """Grant the ticket, refuse it, or put it in line. After `settle`, again for a retry."""
        with self.lock:
            ticket.granted = False
            self._consider(ticket, first=True)

    def tick(self, ticket: Ticket) -> None:
        """Look again at a waiting ticket, and end a wait that has become hopeless."""
        with self.lock:
            if ticket in self._lines.waiting:
                self._advance(self._consider(ticket))
            if ticket in self._lines.waiting and (stop := self._lost_patience(ticket)):
                self.turn_away(ticket, stop)

    def turn_away(self, ticket: Ticket, stop: BudgetExceeded) -> None:
        """End a wait. Call it holding the lock."""
        ticket.stop = stop
        self._advance(self._lines.place(ticket, []))

    def leave(self, ticket: Ticket) -> None:
        """The caller has given up before sending: it may be waiting, or just have been granted."""
        with self.lock:
            self._advance(self._lines.place(ticket, []))
        self.settle(ticket, NOTHING)

    def settle(self, ticket: Ticket, cost: Amounts, *, unknown: bool = False) -> None:
        """End a request's holds. If its outcome is `unknown`, accounts keep the rest of them."""
        with self.lock:
            holds, ticket.holds = ticket.holds, ()
            self.flights.pop(ticket, None)
            for claim, account, held in holds:
                amount = cost[claim.index]
                account.settle(held, amount, max(held - amount, 0) if unknown else 0)
                if claim.thresholds:
                    crossed = claim.crossed(account.spent - amount, account.spent)
                    ticket.crossed = (*ticket.crossed, *crossed)
            if self._lines.by_account:
                self._advance([account for _, account, _ in holds])

    def count_unheld(self, ticket: Ticket) -> None:
        """Open the accounts of a request that was sent without asking, so `settle` can count it."""
        with self.lock:
            ticket.holds = [(c, a, 0) for c, a in self._books.charges(ticket, self.fleet)]

    def waiters(self) -> list[Ticket]:
        """The calls that wait, oldest first. Call it holding the lock."""
        return list(self._lines.waiting)

    def review(self) -> None:
        """Judge every waiting call again. Call it holding the lock."""
        for ticket in self.waiters():
            if ticket in self._lines.waiting:
                self._advance(self._consider(ticket))

    def charges(self, ticket: Ticket) -> Charges:
        """The ticket's accounts. Call it holding the lock."""
        return self._books.charges(ticket, self.fleet)

    def step(self, ticket: Ticket) -> None:
        """A run is about to go on between calls. Raises if it is latched, killed or overdue."""
        with self.lock:
            runaways.check_latches(ticket)
            runaways.start_clock(ticket, self.clock.monotonic())

    def count(
        self, ticket: Ticket, measure: Measure, name: str, subject: Hashable, member: Hashable
    ) -> None:
        with self.lock:
            runaways.count(ticket, measure, name, subject, member)

    def _consider(self, ticket: Ticket, *, first: bool = False) -> list[Account]:
        """Judge one ticket. Returns the accounts whose lines it has left."""
        asked_before = ticket.needs
        try:
            if ticket.plan.version != self._version:
                ticket.plan = self.plan(ticket.plan.operation, ticket.plan.labels)
            if not ticket.only_stale:
                self._check(ticket, first)
            ticket.granted = self._fit(ticket)
        except BudgetExceeded as stop:
            ticket.stop = stop.with_traceback(None)
        if ticket.granted or ticket.stop is not None:
            if first:
                return []
            if ticket.wake is not None:
                ticket.wake()
            return self._lines.place(ticket, [])
        if first:
            ticket.waiting_since = ticket.moved_at = self.clock.monotonic()
        if any(account.shared for _, account in ticket.short) and self.fleet is not None:
            known = {need.account for need in asked_before if need.account.shared}
            if first or any(n.account.shared and n.account not in known for n in ticket.needs):
                ticket.answered = False
            if not ticket.answered or ticket.needs != asked_before:
                self.fleet.ask()
        return self._lines.place(ticket, [account for _, account in ticket.short])

    def _check(self, ticket: Ticket, first: bool) -> None:
        plan = ticket.plan
        if plan.kills or ticket.run.latch is not None or ticket.budgets:
            runaways.check_latches(ticket)
        if plan.missing_label is not None:
            raise refusals.unlabelled(*plan.missing_label)
        if plan.counts or ticket.budgets or ticket.retrying:
            runaways.start_clock(ticket, self.clock.monotonic())
        if first and ticket.demand is not None and not ticket.retrying:
            if plan.per_call:
                check_size(ticket, ticket.demand)
            for fan_out, branch in ticket.branches:
                runaways.count(ticket, "branches", "", fan_out, branch)

    def _fit(self, ticket: Ticket) -> bool:
        charges = self._books.charges(ticket, self.fleet)
        demand, now = ticket.demand, self.clock.time()
        if ticket.number and ticket.answered:
            # An answer about a window that has since ended says nothing of the new one.
            asked = {need.account for need in ticket.needs}
            ticket.answered = not ticket.needs or all(
                account in asked or not account.shared
                for claim, account in charges
                if claim.holds and demand is not None
            )
        if demand is None:
            return judge_question(ticket, charges, (self._least_nano_usd, 1, 1, 1, 1), now)
        if "priced" not in ticket.plan.memo:
            ticket.plan.memo["priced"] = True
            self._note_price(demand)
        taken: Sequence[Account] = ()
        if self._lines.by_account:
            taken = self._lines.ahead_of(ticket, [account for _, account in charges])
        amounts = judge(ticket, demand, charges, taken, now)
        if amounts is None:
            return False
        holds = ticket.holds = []
        for claim, account in charges:
            amount = amounts[claim.index] if claim.holds else 0
            account.hold(amount)
            holds.append((claim, account, amount))
        self.flights[ticket] = None
        if "seconds" in ticket.plan.per_call:
            claim = ticket.plan.per_call["seconds"][0]
            runaways.set_deadline(ticket, claim, ticket.run, self.clock.monotonic())
        if ticket.deadline_claim is not None or ticket.abandon is not None:
            self.watchdog.watch(ticket)
        return True

    def _note_price(self, demand: Demand) -> None:
        """Remember the cheapest reply worth having, which is what `ensure()` asks room for."""
        if demand.output_tokens:
            tokens = min(demand.output_tokens, LEAST_OUTPUT_TOKENS)
            least = Bound(demand, LEAST_OUTPUT_TOKENS).amounts(tokens)[0]
            if least and (not self._least_nano_usd or least < self._least_nano_usd):
                self._least_nano_usd = least

    def _advance(self, accounts: list[Account]) -> None:
        """Serve the heads of these accounts' lines, and of those that they in turn leave."""
        while accounts:
            if line := self._lines.by_account.get(accounts.pop()):
                accounts += self._consider(line[0])

    def _lost_patience(self, ticket: Ticket) -> BudgetExceeded | None:
        now = self.clock.monotonic()
        lines = self._lines.by_account
        progress = [(a.unspent(c.limit), lines[a][0].number) for c, a in ticket.short]
        if progress != ticket.progress and ticket.progress is not None:
            ticket.moved_at = now
        ticket.progress = progress
        unreachable_seconds = self.fleet.unreachable_seconds() if self.fleet else 0
        for claim, account in ticket.short:
            max_wait_seconds = claim.rule.max_wait_seconds
            overdue = now - ticket.moved_at >= max_wait_seconds
            if account.shared and unreachable_seconds:
                if ticket.only_stale or overdue or unreachable_seconds >= OFFLINE_SECONDS:
                    return refusals.offline(claim, account)
            elif account.shared and not ticket.answered:
                if now - ticket.moved_at >= max(max_wait_seconds, OFFLINE_SECONDS):
                    return refusals.offline(claim, account)
            elif overdue and not (
                waits_for_window(claim, account, self.clock.time())
                and now - ticket.moved_at < max_wait_seconds + 1  # the window's end is on its way
            ):
                return refusals.busy(claim, account, waits_on_itself=False)
        return None

    def _replan(self) -> None:
        self._version += 1
        self._plans = {}
        self.review()

    def _begin_process(self) -> None:
        self.lock = threading.RLock()
        self._lines = Lines()
        self._books = Books(lambda: self.clock.time())
        # After a fork, the parent's calls in flight will never be heard of here.
        for ticket in self.flights:
            for _, account, held in ticket.holds:
                if not account.shared:
                    account.settle(held, 0, held)
            ticket.holds = ()
        self.flights = {}
        self.watchdog = Watchdog(self.lock, self.flights)


def _begin_child() -> None:
    for guard in list(_guards):
        guard._begin_process()


_guards: weakref.WeakSet[Guard] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_child)
