"""One model call below LangChain's cache: admitted, sent, settled and reported."""

from __future__ import annotations

import asyncio
import time
from contextvars import ContextVar
from operator import add
from typing import TYPE_CHECKING, Any, cast

from opentelemetry import context as otel_context
from opentelemetry import trace

from spendfuse import faults
from spendfuse.errors import BudgetExceeded
from spendfuse.guard import refusals
from spendfuse.guard.demand import Bound
from spendfuse.guard.guard import NOTHING
from spendfuse.guard.scope import current, release
from spendfuse.guard.tickets import Ticket
from spendfuse.guard.waiting import aadmit, admit
from spendfuse.langchain import billing, loops, wrappers
from spendfuse.langchain.billing import NO_BILL, Bill
from spendfuse.langchain.clients import rejected_output_limit, with_output_limit
from spendfuse.langchain.interruption import Interruption, Stopped
from spendfuse.langchain.places import carrying
from spendfuse.langchain.replies import Reply
from spendfuse.langchain.shapes import shape
from spendfuse.pricing.usage import Reading
from spendfuse.providers import exchange as exchanges
from spendfuse.runtime import mark_stopped

if TYPE_CHECKING:
    from contextvars import Token

    from opentelemetry.trace import Span

    from spendfuse.guard.accounts import Account
    from spendfuse.guard.calls import Amounts
    from spendfuse.guard.plans import Claim
    from spendfuse.langchain.shaping import Request

# What a crashed process's call is taken to have generated, at most.
_LIKELY_OUTPUT_TOKENS = 512
_UNHEARD = (asyncio.CancelledError, KeyboardInterrupt, SystemExit, TimeoutError, Stopped)

# Set while the model's own code runs.
inside: ContextVar[ModelCall | None] = ContextVar("spendfuse_call", default=None)


class ModelCall:
    """Every method keeps our own bugs to itself; only refusals are raised."""

    span: Span | None = None
    ended = False
    passed_on = False  # to another model, which is the one that is billed
    bill = NO_BILL  # of the requests that are settled
    _sent_at: float | None = None  # of the request in flight
    _tokens: tuple[Token[Any], ...] = ()

    def __init__(self, request: Request, model: Any, prompt: Any, kwargs: dict[str, Any]) -> None:
        self.request = request
        self.program = program = request.program
        self.model = self.asked_model = model
        self.kwargs = self._asked_kwargs = kwargs
        self._prompt = prompt
        self._book = program.policy.book
        self._client, plan = request.plan(model, kwargs)
        self._demand = billing.demand_of(self._book, self._client, plan.operation, prompt, kwargs)
        place, _, scope = request.site
        self.ticket = ticket = Ticket(plan, place.run, self._demand, scope.budgets)
        ticket.branches, ticket.step = place.branches + scope.branches, place.step
        place.run.labels = request.site.labels
        self.record = program.new_call(plan, place.run)
        self.record.output_limit = self._client.output_limit
        self.exchange = exchanges.Exchange(self)
        self.interruption = Interruption(self.exchange)
        ticket.interrupt = self.interruption.interrupt
        self.is_wrapper = wrappers.wraps_another(model)
        if not self.is_wrapper:
            self.span = program.spans.start_call(self.record, place.span)

    def admit(self) -> None:
        if not self.is_wrapper:
            try:
                admit(self.program.guard, self.ticket)
                self._sending()
            except BaseException as error:
                self._not_admitted(error)

    async def aadmit(self) -> None:
        self.interruption.loop = asyncio.get_running_loop()
        if not self.is_wrapper:
            try:
                await aadmit(self.program.guard, self.ticket)
                self._sending()
            except BaseException as error:
                self._not_admitted(error)

    def retry(self, previous: exchanges.Failure) -> None:
        """The provider's SDK is about to repeat a request, which is admitted as a new one."""
        self._settle_failed(previous)
        try:
            self.admit()
        except BudgetExceeded as stop:
            raise Stopped(stop) from None

    async def aretry(self, previous: exchanges.Failure) -> None:
        self._settle_failed(previous)
        try:
            await self.aadmit()
        except BudgetExceeded as stop:
            raise Stopped(stop) from None

    def __enter__(self) -> None:
        """Around the model's own code: its requests are watched, and its span is current."""
        self._tokens = (
            inside.set(self),
            exchanges.active.set(self.exchange),
            current.set(carrying(self.request.site)),
        )
        if self.span is not None:
            self._tokens += (otel_context.attach(trace.set_span_in_context(self.span)),)

    def __exit__(self, *_: object) -> None:
        tokens, self._tokens = self._tokens, ()
        for token in tokens:
            release(token)

    def pass_on(self) -> None:
        """The model is calling another, so it has no bill of its own, and needs no hold."""
        if self._sent_at is not None and self.exchange.requests:
            return  # it has made a request itself
        self.passed_on = True
        if self._sent_at is not None:
            self._sent_at, self.record.requests = None, 0
            self.program.guard.settle(self.ticket, NOTHING)

    @faults.contained("sending a call again")
    def drop_limit(self, error: BaseException) -> bool:
        """Whether to send again without our limit, because the provider's own is lower."""
        if self.model is self.asked_model or self.exchange.fate != "rejected":
            return False
        if not rejected_output_limit(error):
            return False
        self.model, self.kwargs = self.asked_model, self._asked_kwargs
        return True

    def succeeded(self, reply: Reply) -> None:
        """Raises if the reply was cut short by our limit, or asks for a tool once too often."""
        if stop := self._end(reply, None):
            raise stop

    def failed(self, reply: Reply, error: BaseException) -> None:
        """Raises the refusal behind the error, if there is one; else the caller raises it."""
        if (stop := self._end(reply, error)) and stop is not error:
            raise stop from None

    def abandoned(self, reply: Reply) -> None:
        """A stream's reader has left. Should it come back after all, it gets an error."""
        if not self.ended:
            self.interruption.interrupt(refusals.orphaned())
            self._end(reply, GeneratorExit())

    @property
    def replies(self) -> int:
        return self._demand.replies

    def bounding_claim(self) -> tuple[Claim, Account | None] | None:
        """The limit that relies on the reply ending at `ticket.output_limit`, if any does."""
        ticket = self.ticket
        if ticket.limited_by is not None:
            return ticket.limited_by, ticket.limited_on
        for claim, account, held in ticket.holds:
            if held and claim.measure in ("usd", "tokens", "output_tokens"):
                return claim, account
        return None

    def _sending(self) -> None:
        ticket, record = self.ticket, self.record
        self._sent_at = time.monotonic()
        record.requests += 1
        if ticket.limited_by is not None and not ticket.retrying:
            limited = with_output_limit(self.model, self.kwargs, ticket.output_limit)
            if limited is not None:
                self.model, self.kwargs = limited
        if (fleet := self.program.guard.fleet) is not None:
            record.holds = holds = [(account, held) for _, account, held in ticket.holds]
            record.leases = [lease for account, _ in holds if (lease := account.lease_name())]
            bound = Bound(self._demand, self._demand.size.quick_bound // 4)
            record.estimate = bound.amounts(min(ticket.output_limit, _LIKELY_OUTPUT_TOKENS))
            if ticket.retrying:
                earlier = self.bill.amounts(record.requests - 1)
                record.estimate = cast("Amounts", tuple(map(add, earlier, record.estimate)))
            fleet.sending(record)

    def _not_admitted(self, error: BaseException) -> None:
        if isinstance(error, Exception) and not isinstance(error, BudgetExceeded):
            faults.report("admitting a call")
            self._sent_at = self._sent_at or time.monotonic()
            return
        if not self.ticket.retrying:
            self._end(Reply(), error)
        raise error

    @faults.contained("settling a failed request")
    def _settle_failed(self, failure: exchanges.Failure) -> None:
        if self._sent_at is not None:
            unknown = failure == "unknown"
            self._settle(self._estimate(None, Reply(), cut=True) if unknown else NO_BILL, unknown)
        self.ticket.retrying = True

    def _end(self, reply: Reply, error: BaseException | None) -> BudgetExceeded | None:
        stop = error.refusal if isinstance(error, Stopped) else None
        if self.ended:
            return stop
        self.ended = True
        if error is not None and self._sent_at is None and isinstance(error, BudgetExceeded):
            stop = error
        try:
            try:
                stop = self._conclude(reply, error, stop)
            finally:
                # Whatever went wrong above, nothing stays held and nothing stays open.
                self.ticket.interrupt = self.ticket.abandon = None
                if self.ticket.holds or not self.ticket.granted:
                    self.program.guard.leave(self.ticket)
                self.exchange.close()
        except Exception:
            faults.report("ending a call")
        return stop

    def _conclude(
        self, reply: Reply, error: BaseException | None, stop: BudgetExceeded | None
    ) -> BudgetExceeded | None:
        record, ticket = self.record, self.ticket
        if (self.is_wrapper or self.passed_on) and not self._is_billed_itself(reply):
            if not self.is_wrapper:
                self.program.report(record, None, ())  # ends the hold that the spool has
                if self.span is not None:
                    self.span.end()
            return stop
        sent = self._sent_at is not None
        if sent:
            reading = self._settle_last(reply, error)
            if stop is None and reading is not None and reading.hit_limit:
                stop = self._cut_at_our_limit(reading)
        message = None
        listens = self.span is not None or self.program.guard.fleet is not None
        if error is None and record.operation == "chat" and (listens or self._limits_tools()):
            message = reply.gist()
        if stop is None and (tool_calls := getattr(message, "tool_calls", None)):
            try:
                loops.count_requested_tools(self.program, ticket, tool_calls)
            except BudgetExceeded as repeat:
                stop = repeat
        if stop is not None and sent:
            stop.partial = reply.partial()
        if listens and record.requests and record.operation == "chat":
            record.shape = self._shape(message)
        self._report(stop, error, sent)
        return stop

    def _is_billed_itself(self, reply: Reply) -> bool:
        """For a model taken for a wrapper. If it wasn't one, its call is counted after the fact."""
        reported = None if self.passed_on else reply.reported()
        if not self.exchange.requests and (reported is None or reported.usage is None):
            if self.passed_on:
                wrappers.learn(self.asked_model, wraps=True)
            return False
        wrappers.learn(self.asked_model, wraps=False)
        self.span = self.span or self.program.spans.start_call(
            self.record, self.request.site.place.span
        )
        self.record.requests = max(self.record.requests, 1)
        self._sent_at = time.monotonic()
        self.program.guard.count_unheld(self.ticket)
        return True

    def _settle_last(self, reply: Reply, error: BaseException | None) -> Reading | None:
        exchange = self.exchange
        reading = exchange.reading()
        if reading is None or (reading.usage is None and reading.billed_nano_usd is None):
            reported = reply.reported()
            if reported is not None and (reading is None or reported.usage is not None):
                reading = reported
                reading.complete &= error is None
        if reading is not None:
            self.record.response_model, self.record.response_id = reading.model, reading.response_id
        if reading is not None and reading.complete and (reading.usage or reading.billed_nano_usd):
            bill = billing.priced(self._book, self._client, reading)
            self._settle(bill, bill.nano_usd is None)
        elif error is None or reply.generations():
            self._settle(self._estimate(reading, reply, cut=error is not None), False)
        elif exchange.fate in ("unknown", "accepted") or (
            not exchange.requests and isinstance(error, _UNHEARD)
        ):
            # A stream that was accepted stops when it is closed; a plain call may run to its end.
            unknown = exchange.fate != "accepted" or type(reply) is Reply
            self._settle(self._estimate(reading, reply, cut=True), unknown)
        else:
            self._settle(NO_BILL, False)
        return reading

    def _estimate(self, reading: Reading | None, reply: Reply, *, cut: bool) -> Bill:
        return billing.estimated(
            self._book,
            self._client,
            reading,
            self._demand,
            reply,
            open_seconds=time.monotonic() - self._sent_at if cut and self._sent_at else 0,
            most_output_tokens=self.ticket.output_limit * self._demand.replies,
        )

    def _settle(self, bill: Bill, unknown: bool) -> None:
        self._sent_at = None
        if bill.usage and bill.usage.output_tokens > self.ticket.output_limit * self.replies:
            self._warn_of_overrun()
        self.bill = bill if self.bill is NO_BILL else self.bill.plus(bill)
        self.program.guard.settle(self.ticket, bill.amounts(1), unknown=unknown)

    def _warn_of_overrun(self) -> None:
        if self.ticket.limited_by is not None and not self.interruption.is_stream:
            model = self.record.labels["model"]
            faults.warn_once(
                ("overrun", model),
                f"{model} wrote more than a limit allowed: its server ignores output limits, or "
                "its client has none. Only a streamed reply of it can be cut",
            )

    def _cut_at_our_limit(self, reading: Reading) -> BudgetExceeded | None:
        limit = self.ticket.output_limit
        if self.model is self.asked_model or self.ticket.limited_by is None:
            return None
        if reading.usage is not None and reading.usage.output_tokens < limit * 0.9:
            return None  # it was the model's own limit, or its context window
        return self.cut(limit)

    def cut(self, output_tokens: int) -> BudgetExceeded | None:
        """The refusal for a reply that reached our limit; None if its rule is one to trim."""
        bounding = self.bounding_claim()
        if bounding is None:
            return None
        claim, account = bounding
        if claim.rule.action == "trim":
            self.request.shaped_by = claim
            return None
        with self.program.guard.lock:
            return refusals.cut(claim, account, output_tokens)

    def _limits_tools(self) -> bool:
        return bool(self.ticket.budgets) or "tool_repeats" in self.ticket.plan.counts

    @faults.contained("describing a call for the audit")
    def _shape(self, message: Any) -> str:
        place = self.request.site.place
        return shape(
            self.program.guard.hash_key,
            self._prompt,
            self._asked_kwargs,
            message,
            attempt=place.attempt,
            branch=bool(self.ticket.branches),
            node_visits=place.visits,
            tool_repeats=loops.most_tool_repeats(place.run),
            task=place.task or "",
        )

    def _report(self, stop: BudgetExceeded | None, error: BaseException | None, sent: bool) -> None:
        record, ticket = self.record, self.ticket
        record.usage, record.cost_nano_usd, record.cost_source = self.bill
        if stop is not None:
            mark_stopped(record, stop, sent=sent)
        else:
            if isinstance(error, Exception):
                record.outcome, record.error_type = "error", type(error).__qualname__
            elif error is not None:
                record.outcome = "cancelled"
            if claim := self.request.shaped_by:
                record.rule, record.action = claim.rule.name, claim.rule.action
        record.crossed = ticket.crossed
        if ticket.run.crossed or ticket.plan.watched:
            told, ticket.run.crossed = ticket.run.crossed, []
            record.crossed = [*ticket.crossed, *told, *self._sizes_crossed()]
        self.program.report(record, self.span, ticket.budgets)

    def _sizes_crossed(self) -> list[str]:
        amounts = self.bill.amounts(0)
        sizes = {
            "input_tokens": amounts[2],
            "output_tokens": amounts[3],
            "messages": self._demand.messages,
            "seconds": (time.time_ns() - self.record.started_ns) // 1_000_000,
        }
        return [
            crossing
            for claim in self.ticket.plan.watched
            for crossing in claim.crossed(0, sizes.get(claim.measure, 0))
        ]
