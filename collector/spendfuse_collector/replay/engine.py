"""Puts calls through the real guard, one after another, and notes what the rules do to each."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from spendfuse.errors import BudgetExceeded, Killed
from spendfuse.guard import refusals, runaways
from spendfuse.guard.guard import NOTHING, Guard
from spendfuse.guard.plans import Claim, Plan
from spendfuse.guard.room import next_stand_in
from spendfuse.guard.scope import Run
from spendfuse.guard.tickets import Ticket
from spendfuse.pricing.book import PriceBook
from spendfuse.rules.measures import Measure
from spendfuse.rules.model import Key, RuleSet
from spendfuse.wire.kills import Kill
from spendfuse_collector.budgets.series import shared_rules
from spendfuse_collector.control.kills import exactly
from spendfuse_collector.replay.calls import PlannedCall
from spendfuse_collector.replay.fleet import MadeUpClock, MemoryAccount, MemoryFleet

Kind = Literal["refused", "cut", "trimmed", "downgraded", "waited", "alert", "kill"]

# A run is forgotten once this many others have made a call since its last.
_MOST_OPEN_RUNS = 100_000
_OUT_OF_ROOM = ("exhausted", "too_large")


class Effect(NamedTuple):
    """One thing that a rule did."""

    kind: Kind
    rule: str
    key: Key = ()
    cause: str | None = None  # of a refusal or a cut
    percent: float | None = None  # of an alert
    saved_nano_usd: int = 0
    message: str = ""


class Played(NamedTuple):
    effects: list[Effect]
    cost_nano_usd: int


class Replay:
    def __init__(self, rules: RuleSet) -> None:
        self.book = PriceBook(rules)
        self.clock = MadeUpClock()
        self._shared_rules = shared_rules(rules)
        self._fleet = MemoryFleet(self.clock)
        self._guard = Guard(self._fleet, self.clock)
        self._guard.set_rules(rules)
        self._runs: OrderedDict[str, Run] = OrderedDict()
        self._kill_rules = [rule for rule in self._shared_rules if rule.action == "kill"]
        self._kills: dict[tuple[str, Key], Kill] = {}  # the latest of each account
        self._waited_until: dict[tuple[str, Key], float] = {}
        self._numbers = itertools.count()

    def call(self, call: PlannedCall, *, send: bool = True) -> Played:
        """Without `send`, a call that is admitted is dropped, and costs nothing."""
        effects: list[Effect] = []
        self.clock.now = call.at
        run = self._run(call.run_id)
        plan = self._guard.plan(call.operation, call.labels)
        if self._waited_until:
            self._keep_turn(plan, effects)
        tried: set[str] = set()
        while plan.downgrades and (
            found := next_stand_in(self._guard, Ticket(plan, run, None), call.model, tried)
        ):
            claim, stand_in = found
            call = _shaped(call, call.changed(self.book, model=stand_in), claim, effects)
            plan = self._guard.plan(call.operation, call.labels)
        if plan.trims and call.operation == "chat":
            call = self._trim(call, plan, effects)
        if self._kills:
            self._apply_kills(call.labels)
        ticket = Ticket(plan, run, call.demand(self.book))
        if call.branch:
            ticket.branches = [("", next(self._numbers))]
        self._guard.enter(ticket)
        while not ticket.decided:
            self._wait(ticket, effects)

        if ticket.stop is not None:
            effects.append(_stopped("refused", ticket.stop, call.cost_nano_usd or 0))
            amounts = NOTHING
        elif not send:
            self._guard.leave(ticket)
            return Played([], 0)
        else:
            call = self._send(call, ticket, effects)
            amounts = call.amounts
        self._tell_local_thresholds(ticket, effects)
        for claim in self._shared_claims(ticket.plan):
            account = self._fleet.account(claim.rule, claim.key, claim.measure)
            if claim.rule.action == "alert":  # the guard leaves these to the collector
                account.spent += amounts[claim.index]
            self._watch(claim, account, effects)
        return Played(effects, amounts[0])

    def count(
        self, at: float, labels: Mapping[str, str], run_id: str, measure: Measure, name: str
    ) -> list[Effect]:
        """A step between model calls: a tool's run, or a visit to a node."""
        self.clock.now = at
        self._apply_kills(labels)
        ticket = Ticket(self._guard.plan("invoke_workflow", labels), self._run(run_id), None)
        effects = []
        try:
            self._guard.step(ticket)
            self._guard.count(ticket, measure, name, name, next(self._numbers))
        except BudgetExceeded as stop:
            effects.append(_stopped("refused", stop, 0))
        self._tell_local_thresholds(ticket, effects)
        return effects

    def _apply_kills(self, labels: Mapping[str, str]) -> None:
        """Give the guard only the kills of these labels' accounts, however many there are."""
        kills = tuple(
            kill
            for rule in self._kill_rules
            if (kill := self._kills.get((rule.name, rule.key_for(labels))))
            and not (kill.expires_at and kill.expires_at.timestamp() <= self.clock.now)
        )
        if kills != self._guard.kills:
            self._guard.set_kills(kills)

    def _run(self, run_id: str) -> Run:
        if (run := self._runs.get(run_id)) is None:
            run = self._runs[run_id] = Run(self.clock.now)
            if len(self._runs) > _MOST_OPEN_RUNS:
                self._runs.popitem(last=False)
        self._runs.move_to_end(run_id)
        return run

    def _keep_turn(self, plan: Plan, effects: list[Effect]) -> None:
        """A call goes no sooner than an earlier one that waited on the same account."""
        for claim in plan.accounts:
            if (until := self._waited_until.get((claim.rule.name, claim.key), 0)) > self.clock.now:
                self._hold_back(claim, until, effects)

    def _wait(self, ticket: Ticket, effects: list[Effect]) -> None:
        # With no other call in flight, there is nothing to wait for but a window's end.
        claim, account = ticket.short[0]
        assert account.resets_at is not None
        self._hold_back(claim, account.resets_at.timestamp(), effects)
        self._guard.tick(ticket)

    def _hold_back(self, claim: Claim, until: float, effects: list[Effect]) -> None:
        if (waited := Effect("waited", claim.rule.name, claim.key)) not in effects:
            effects.append(waited)
        if claim.scope != "run":
            self._waited_until[claim.rule.name, claim.key] = until
        self.clock.now = until

    def _trim(self, call: PlannedCall, plan: Plan, effects: list[Effect]) -> PlannedCall:
        """With no text at hand, messages are taken to be of one size, and to fit exactly."""
        if (claim := plan.trims.get("messages")) and 0 < claim.limit < call.messages:
            tokens = call.usage.input_tokens * claim.limit // call.messages
            shorter = replace(call.changed(self.book, input_tokens=tokens), messages=claim.limit)
            call = _shaped(call, shorter, claim, effects)
        if (claim := plan.trims.get("input_tokens")) and 0 < claim.limit < call.usage.input_tokens:
            call = _shaped(call, call.changed(self.book, input_tokens=claim.limit), claim, effects)
        return call

    def _send(self, call: PlannedCall, ticket: Ticket, effects: list[Effect]) -> PlannedCall:
        """Settle the call, whole or as far as its output limit and its deadline let it come."""
        wanted = call.usage.output_tokens
        by_limit = min(wanted, ticket.output_limit) if ticket.limited_by else wanted
        seconds_left = ticket.deadline - self.clock.now
        by_time = int(wanted * seconds_left / call.seconds) if seconds_left < call.seconds else None
        sent = call
        if by_time is not None and by_time <= by_limit:
            sent = call.changed(self.book, output_tokens=by_time)
            stop = runaways.expire(ticket, ticket.deadline)
            effects.append(_stopped("cut", stop, _saving(call, sent)))
        elif by_limit < wanted:
            sent = call.changed(self.book, output_tokens=by_limit)
        self._guard.settle(ticket, sent.amounts)
        if (claim := ticket.limited_by) and sent.usage.output_tokens == by_limit < wanted:
            if claim.rule.action == "trim":
                _shaped(call, sent, claim, effects)
            else:
                stop = refusals.cut(claim, ticket.limited_on, by_limit)
                effects.append(_stopped("cut", stop, _saving(call, sent)))
        sizes = {"messages": sent.messages, "seconds": round(sent.seconds * 1000)}
        for claim in ticket.plan.watched:
            size = sent.amounts[claim.index] if claim.index >= 0 else sizes.get(claim.measure, 0)
            ticket.run.crossed += claim.crossed(0, size)
        return sent

    def _tell_local_thresholds(self, ticket: Ticket, effects: list[Effect]) -> None:
        if not (ticket.crossed or ticket.run.crossed):
            return
        highest: dict[tuple[str, str], float] = {}
        for crossing in (*ticket.crossed, *ticket.run.crossed):
            percent, measure, rule = crossing.split(" ", 2)
            highest[rule, measure] = max(float(percent), highest.get((rule, measure), 0))
        ticket.run.crossed.clear()
        effects += (Effect("alert", rule, percent=at) for (rule, _), at in highest.items())

    def _shared_claims(self, plan: Plan) -> list[Claim]:
        labels = plan.labels
        claims: list[Claim] | None = plan.memo.get("shared claims")
        if claims is None:
            claims = plan.memo["shared claims"] = [
                Claim(rule, labels, measure, limit)
                for rule in self._shared_rules
                if rule.applies(labels) and not rule.falls_back_to_run(labels)
                for measure, limit in rule.limits_for(labels).items()
            ]
        return claims

    def _watch(self, claim: Claim, account: MemoryAccount, effects: list[Effect]) -> None:
        """The collector's part: alerts, and the kill switch."""
        rule = claim.rule
        refused = any(e.rule == rule.name and e.cause in _OUT_OF_ROOM for e in effects)
        if percent := account.note(claim.limit, refused=refused):
            effects.append(Effect("alert", rule.name, claim.key, percent=percent))
        if account.exhausted and rule.action == "kill":
            last = self._kills.get((rule.name, claim.key))
            ends, last_ends = account.resets_at, last.expires_at if last else None
            if last is None or (ends and last_ends and ends > last_ends):
                # The rule's name as its id tells whose kill refused a call.
                kill = Kill(rule.name, rule.match | exactly(claim.key), "", ends)
                self._kills[rule.name, claim.key] = kill
                effects.append(Effect("kill", rule.name, claim.key))


def _stopped(kind: Kind, stop: BudgetExceeded, saved_nano_usd: int) -> Effect:
    rule = stop.id if isinstance(stop, Killed) else stop.rule or ""
    key = tuple(stop.key.items())
    return Effect(kind, rule, key, stop.cause, None, saved_nano_usd, str(stop))


def _shaped(
    before: PlannedCall, after: PlannedCall, claim: Claim, effects: list[Effect]
) -> PlannedCall:
    """Note that a rule has changed the call, once for each rule."""
    kind: Kind = "trimmed" if claim.rule.action == "trim" else "downgraded"
    saved = _saving(before, after)
    for earlier in [e for e in effects if (e.kind, e.rule) == (kind, claim.rule.name)]:
        effects.remove(earlier)
        saved += earlier.saved_nano_usd
    effects.append(Effect(kind, claim.rule.name, claim.key, saved_nano_usd=saved))
    return after


def _saving(before: PlannedCall, after: PlannedCall) -> int:
    if before.cost_nano_usd is None or after.cost_nano_usd is None:
        return 0
    return before.cost_nano_usd - after.cost_nano_usd
