"""A seeded fleet on a made-up clock and a hostile network.

The guard, the holder and the collector's work functions and SQL are the real ones. The bill is
kept apart from all of them, as a provider would keep it.
"""

import heapq
import itertools
import random
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

from sqlalchemy import create_engine

from spendfuse.guard.calls import Call
from spendfuse.guard.demand import Demand
from spendfuse.guard.guard import Guard
from spendfuse.guard.scope import Run
from spendfuse.guard.tickets import Ticket
from spendfuse.link.encoding import encode_hold
from spendfuse.link.holder import Holder
from spendfuse.link.replay import write_off_all
from spendfuse.link.segments import Contents
from spendfuse.rules.loader import parse_rules
from spendfuse.wire.leases import Farewell
from spendfuse_collector.budgets import charging, leasing
from spendfuse_collector.budgets.listing import list_budgets
from spendfuse_collector.budgets.recalls import current_recalls
from spendfuse_collector.store import dialect
from spendfuse_collector.store.entries import Entry
from spendfuse_collector.store.schema import declared_tables

RULES = parse_rules(
    """
rules:
  - {name: company, window: minute, limit: {usd: 0.20}, max_wait: 1d}
  - {name: tenant, per: tenant, limit: {usd: 0.20, calls: 30}, max_wait: 1d}
  - {name: user, per: user, window: minute, limit: {usd: 0.09}, max_wait: 1d}
""",
    "simulation",
)
NANO_PER_TOKEN = 10_000
RATES = SimpleNamespace(input_nano=0, output_nano=NANO_PER_TOKEN, request_nano=0, tool_call_nano=0)
SIZE = SimpleNamespace(quick_bound=0, tight_bound=lambda: 0, estimate=lambda: 0)
STEP_SECONDS = 0.25
TIMEOUT_SECONDS = 1.0
STORMY_SECONDS = 70
START = 1_800_000_000


class OvershootError(AssertionError):
    pass


class DeadlockError(AssertionError):
    pass


class Process:
    """Plays the part of `Link`, with events in place of its threads."""

    def __init__(self, world):
        self.world, self.alive = world, True
        self.guard = Guard(self, world)
        self.guard.set_rules(RULES)
        self.spool = Contents()
        self.entries, self.estimates, self.tickets = [], {}, []
        self.timeout_at = None
        self.holder = Holder(
            f"{next(world.ids):016x}",
            now=world.monotonic,
            epoch_seconds=world.time,
            waiters=self.guard.waiters,
            review=self.guard.review,
            wake=lambda: None,
            on_kept=self.spool.kept.__setitem__,
        )
        self.account = self.holder.account
        world.processes.append(self)
        world.later(world.random.uniform(0, STEP_SECONDS), self.step)

    def ask(self):
        self.holder.in_use = True

    def unreachable_seconds(self):
        return 0  # so that no wait ends but by being served or refused

    def call(self):
        draw = self.world.random
        labels = {"tenant": draw.choice("ab"), "user": draw.choice("xy")}
        demand = Demand(SIZE, lambda _: RATES, draw.choice((400, 1000, 2500)))
        ticket = Ticket(self.guard.plan("chat", labels), Run(self.world.now), demand)
        self.guard.enter(ticket)
        self.tickets.append(ticket)
        self.send_granted()

    def send_granted(self):
        decided = [ticket for ticket in self.tickets if ticket.decided]
        self.tickets = [ticket for ticket in self.tickets if not ticket.decided]
        for ticket in decided:
            self.world.outcomes[ticket.stop.cause if ticket.stop else "sent"] += 1
            if ticket.granted:
                self.send(ticket)

    def send(self, ticket):
        world, span_id = self.world, next(self.world.ids)
        bound = ticket.output_limit * NANO_PER_TOKEN
        cost = world.random.choice((bound, bound, world.random.randint(1, bound)))
        world.bill(ticket.labels, cost)
        call = Call("chat", ticket.labels, "run", 1, span_id, 0, world.now_ns)
        call.holds = [(account, held) for _, account, held in ticket.holds]
        call.leases = [account.lease_name() for account, _ in call.holds]
        call.estimate = (bound // 4, 0, 0, 0, 1)
        self.spool.holds[span_id] = encode_hold(call, world.now_ns)
        self.estimates[span_id] = self.entry(call, bound // 4)
        world.later(world.random.uniform(0.1, 3), self.finish, ticket, call, cost)

    def finish(self, ticket, call, cost):
        if not self.alive:
            return
        unknown = self.world.stormy and self.world.random.random() < 0.03
        cost = call.estimate[0] if unknown else cost
        self.guard.settle(ticket, (cost, 0, 0, 0, 1), unknown=unknown)
        del self.spool.holds[call.span_id], self.estimates[call.span_id]
        self.entries.append(self.entry(call, cost))
        self.send_granted()

    def entry(self, call, cost):
        span_id, now_ns = call.span_id.to_bytes(8), self.world.now_ns
        return Entry(now_ns, b"", span_id, "", call.labels, cost_nano_usd=cost, leases=call.leases)

    def step(self):
        if not self.alive:
            return
        world = self.world
        world.later(STEP_SECONDS, self.step)
        if self.entries and world.random.random() < 0.2:
            world.transmit(world.ingest, list(self.entries), self)
        if self.timeout_at is not None:
            if world.now < self.timeout_at:
                return
            self.holder.fail()
        message = self.holder.message()
        self.timeout_at = message and world.now + TIMEOUT_SECONDS
        if message:
            world.transmit(world.answer, message, self)
        self.send_granted()

    def receive(self, reply):
        if self.alive:
            if reply.seq == self.holder.seq:
                self.timeout_at = None
            self.holder.receive(reply)
            self.world.audit()
            self.send_granted()

    def acknowledged(self, entries):
        self.entries = [entry for entry in self.entries if entry not in entries]

    def die(self, *, with_its_disk):
        self.alive = False
        self.world.processes.remove(self)
        if with_its_disk:
            self.world.lost_disks += 1
        else:
            self.world.later(self.world.random.uniform(0, 10), self.replay)

    def replay(self):
        self.world.ingest([*self.entries, *self.estimates.values()], self)
        kept = write_off_all(self.spool)[1]
        self.world.kept += sum(kept.values())
        leasing.take_leave(self.world.conn, Farewell(holder=self.holder.id, kept=[*kept.items()]))

    def fork(self):
        return type(self)(self.world)


class World:
    """`World(seed).run()` raises `OvershootError` or `DeadlockError` if a promise is broken."""

    def __init__(self, seed, *, crashes=True):
        self.seed, self.crashes = seed, crashes
        self.random = random.Random(seed)
        self.now = self.started = START + self.random.uniform(0, 60)
        self.ids = itertools.count(1)
        self.events, self.processes = [], []
        self.billed, self.outcomes, self.ledger = Counter(), Counter(), {}
        self.lost_disks = self.kept = 0
        self.stormy = True

    def time(self):
        return self.now

    def monotonic(self):
        return self.now - START

    @property
    def now_ns(self):
        return int(self.now * 1e9)

    def later(self, seconds, action, *arguments):
        heapq.heappush(self.events, (self.now + seconds, next(self.ids), action, arguments))

    def transmit(self, action, *arguments):
        """Deliver it never, once or twice, and sometimes long after what was sent later."""
        for _ in range(self.random.choices((0, 1, 2), (10, 65, 25))[0] if self.stormy else 1):
            late = self.stormy and self.random.random() < 0.2
            self.later(self.random.uniform(0, 5 if late else 0.1), action, *arguments)

    def bill(self, labels, cost):
        for rule in RULES.rules:
            window = int(self.now // 60) if rule.window else 0
            for measure, limit in rule.limit.items():
                account = (rule.name, rule.key_for(labels), window, measure)
                self.billed[account] += cost if measure == "usd" else 1
                if self.billed[account] > limit:
                    raise OvershootError(f"seed {self.seed}: {account} {self.billed[account]}")

    def audit(self):
        """Were every process to spend all its credit this instant, the caps must still hold."""
        credit = Counter()
        for process in self.processes:
            for lease in process.holder._leases.values():
                if not lease.is_over(self.monotonic()):
                    window = int(self.now // 60) if lease.rule.window else 0
                    free = lease.free(lease.rule.limit[lease.measure])
                    credit[lease.rule, lease.key, window, lease.measure] += max(0, free)
        for (rule, *account), free in credit.items():
            if self.billed[rule.name, *account] + free > rule.limit[account[-1]]:
                raise OvershootError(f"seed {self.seed}: too much credit on {rule.name} {account}")

    def answer(self, message, process):
        self.transmit(process.receive, leasing.answer(self.conn, RULES, message))

    def ingest(self, entries, process):
        new = [entry for entry in entries if entry.span_id not in self.ledger]
        self.ledger |= {entry.span_id: entry for entry in new}
        charging.charge(self.conn, RULES, new)
        self.transmit(process.acknowledged, entries)

    def push_recalls(self):
        self.later(0.5, self.push_recalls)
        if recalls := current_recalls(self.conn):
            for process in self.processes:
                self.transmit(process.holder.recall, recalls)

    def stir(self):
        """A burst of calls, or a crash, or a fork."""
        if not self.stormy:
            return
        self.later(self.random.expovariate(1), self.stir)
        process, luck = self.random.choice(self.processes), self.random.random()
        if luck < 0.05 and self.crashes and len(self.processes) > 2:
            process.die(with_its_disk=luck < 0.025)
        elif 0.05 <= luck < 0.1 and len(self.processes) < 5:
            process.fork()
        else:
            for _ in range(self.random.choice((1, 1, 1, 3))):
                process.call()

    def run(self):
        engine = create_engine("sqlite://")
        with ExitStack() as stack:
            stack.callback(engine.dispose)
            self.conn = stack.enter_context(engine.connect())
            tables = declared_tables().tables
            for name in ("accounts", "leases", "holders", "limits"):
                tables[name].create(self.conn)
            for module in (dialect, charging):
                stack.enter_context(mock.patch.object(module, "time", self))
            self._run()
        return self

    def _run(self):
        for _ in range(3):
            Process(self)
        self.push_recalls()
        self.stir()
        self._advance(STORMY_SECONDS)
        self.stormy = False
        # The longest fair wait is for a lost holder to be counted silent, and then for the queue.
        for _ in range(90):
            self._advance(1)
            if not any(process.tickets or process.estimates for process in self.processes):
                break
        else:
            raise DeadlockError(f"seed {self.seed}")
        for process in list(self.processes):
            process.die(with_its_disk=False)
        self._advance(11)
        self.budgets = list_budgets(self.conn, RULES)

    def _advance(self, seconds):
        until = self.now + seconds
        while self.events and self.events[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)
        self.now = until
