"""One model call below LangChain's cache: admitted, sent, settled and reported."""

from __future__ import annotations

import asyncio
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from opentelemetry import context as otel_context
from opentelemetry import trace

from spendfuse import faults
from spendfuse.errors import BudgetExceeded
from spendfuse.guard import refusals
from spendfuse.guard.guard import NOTHING
from spendfuse.guard.scope import current, release
from spendfuse.guard.tickets import Ticket
from spendfuse.guard.waiting import aadmit, admit
from spendfuse.langchain import loops, outcomes, wrappers
from spendfuse.langchain.clients import rejected_output_limit
from spendfuse.langchain.interruption import Interruption, Stopped
from spendfuse.langchain.meter import Meter, demand_of
from spendfuse.langchain.places import carrying
from spendfuse.langchain.prompts import measure, prompt_options
from spendfuse.langchain.replies import Reply
from spendfuse.providers import exchange as exchanges
from spendfuse.runtime import mark_stopped

if TYPE_CHECKING:
    from contextvars import Token

    from opentelemetry.trace import Span

    from spendfuse.langchain.descriptions import Description
    from spendfuse.langchain.shaping import Request

# Set while the model's own code runs.
inside: ContextVar[ModelCall | None] = ContextVar("spendfuse_call", default=None)


class ModelCall:
    """Every method keeps our own bugs to itself; only refusals are raised."""

    __slots__ = (
        *("_asked_kwargs", "_description", "_meter", "_prompt", "_tokens", "asked_model", "demand"),
        *("ended", "exchange", "interruption", "is_wrapper", "kwargs", "model", "passed_on"),
        *("program", "record", "request", "span", "ticket", "__weakref__"),
    )

    def __init__(
        self,
        request: Request,
        description: Description,
        model: Any,
        prompt: Any,
        kwargs: dict[str, Any],
        reentry: bool,
    ) -> None:
        self.request = request
        self.program = program = request.program
        self.model = self.asked_model = model
        self.kwargs = self._asked_kwargs = kwargs
        self.ended = False
        self.passed_on = False  # to another model, which is the one that is billed
        self._description = description
        self._tokens: tuple[Token[Any], ...] = ()
        book, site, client = program.policy.book, request.site, description.client
        place, scope, plan = site.place, site.scope, request.plan(description)
        self._prompt = measure(prompt, prompt_options(model, kwargs))
        self.demand = demand = demand_of(book, client, plan.operation, self._prompt)
        branches = place.branches + scope.branches
        self.ticket = Ticket(plan, place.run, demand, scope.budgets, branches, place.step)
        place.run.labels = site.labels
        self.record = record = program.new_call(plan, place.run)
        record.output_limit = client.output_limit
        self._meter = Meter(book, client, demand, record)
        self.exchange = exchanges.Exchange(self)
        self.interruption = Interruption(self.exchange)
        self.ticket.interrupt = self.interruption.interrupt
        self.is_wrapper = not reentry and wrappers.wraps_another(model, demand)
        self.span: Span | None = None
        if not self.is_wrapper:
            self.span = program.spans.start_call(record, place.span)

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
        self._settle_repeated(previous)
        try:
            self.admit()
        except BudgetExceeded as stop:
            raise Stopped(stop) from None

    async def aretry(self, previous: exchanges.Failure) -> None:
        self._settle_repeated(previous)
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

    def covers_reentry(self) -> bool:
        """Whether the model, reaching its own code again as by `super()`, is still in this call.

        Not if it has made its request already, as a subclass does that votes or tries again.
        """
        if self.record.operation != "chat":
            return True  # the others are sent in batches, all under one hold
        done = self.exchange.fate == "accepted" and not self.exchange.is_busy
        return self._meter.sent_at is not None and not done

    def as_asked(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Arguments that the model passes on to itself, without the limit that we put in them."""
        ours = {k for k, v in self.kwargs.items() if v is not self._asked_kwargs.get(k)}
        merged = {**kwargs, **{k: v for k, v in self._asked_kwargs.items() if k in ours}}
        return {k: v for k, v in merged.items() if k not in ours or k in self._asked_kwargs}

    def pass_on(self) -> None:
        """The model is making a call that is admitted on its own, so this one needs no hold."""
        if self.exchange.is_busy:
            return
        self.passed_on = True
        if self._meter.sent_at is None:
            return
        if self.exchange.requests:
            cost, unknown = self._meter.charge_last(self.exchange, Reply(), None)
            self.exchange.set_aside()
        else:
            cost, unknown, self._meter.sent_at = NOTHING, False, None
            self.record.requests -= 1
        self.program.guard.settle(self.ticket, cost, unknown=unknown)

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
        self.interruption.task = None
        if stop := self._end(reply, None):
            raise stop

    def failed(self, reply: Reply, error: BaseException) -> None:
        """Raises the refusal behind the error, if there is one; else the caller raises it."""
        if (stop := self._end(reply, self.interruption.explain(error))) and stop is not error:
            raise stop from None

    def abandoned(self, reply: Reply) -> None:
        """A stream's reader has left. Should it come back after all, it gets an error."""
        if not self.ended:
            self.interruption.interrupt(refusals.orphaned())
            self._end(reply, GeneratorExit())

    def cut(self) -> BudgetExceeded | None:
        """The refusal for a reply that reached our limit; None if its rule is one to trim."""
        bounding = self.ticket.bounded_by()
        if bounding is None:
            return None
        claim, account = bounding
        if claim.rule.action == "trim":
            self.request.shaped_by = claim
            return None
        with self.program.guard.lock:
            return refusals.cut(claim, account, self.ticket.output_limit)

    def _sending(self) -> None:
        ticket, record = self.ticket, self.record
        self._meter.start(ticket.output_limit)
        if ticket.limited_by is not None and not ticket.retrying:
            limit = ticket.output_limit
            self.model, self.kwargs = self._description.limited(self.model, self.kwargs, limit)
        if (fleet := self.program.guard.fleet) is not None and ticket.bound is not None:
            record.holds, record.leases = holds, leases = [], []
            for _, account, held in ticket.holds:
                if account.shared:
                    holds.append((account, held))
                    if lease := account.lease_name():
                        leases.append(lease)
            record.estimate = self._meter.likely_total(ticket.bound)
            fleet.sending(record)

    def _not_admitted(self, error: BaseException) -> None:
        if isinstance(error, Exception) and not isinstance(error, BudgetExceeded):
            faults.report("admitting a call")
            if self._meter.sent_at is None:
                self._meter.start(self.demand.output_tokens)
            return
        if not self.ticket.retrying:
            self._end(Reply(), error)
        raise error

    @faults.contained("settling a failed request")
    def _settle_repeated(self, failure: exchanges.Failure) -> None:
        if self._meter.sent_at is not None:
            cost, unknown = self._meter.charge_repeated(may_be_billed=failure == "unknown")
            self.program.guard.settle(self.ticket, cost, unknown=unknown)
        self.ticket.retrying = True

    def _end(self, reply: Reply, error: BaseException | None) -> BudgetExceeded | None:
        stop = error.refusal if isinstance(error, Stopped) else None
        if self.ended:
            return stop
        self.ended = True
        if isinstance(error, BudgetExceeded) and self._meter.sent_at is None:
            stop = error
        ticket = self.ticket
        try:
            try:
                if not (self.is_wrapper or self.passed_on) or self._is_billed_after_all(reply):
                    stop = self._conclude(reply, error, stop)
            finally:
                # Whatever went wrong above, nothing stays held and nothing stays open.
                ticket.interrupt = ticket.abandon = None
                if ticket.holds or not ticket.granted:
                    self.program.guard.leave(ticket)
                self.exchange.close()
        except Exception:
            faults.report("ending a call")
        return stop

    def _is_billed_after_all(self, reply: Reply) -> bool:
        """For a model taken for a wrapper. If it wasn't one, its call is counted after the fact."""
        program, record = self.program, self.record
        # A wrapper that answers from a cache of its own repeats the usage of an earlier call.
        repeats = self.passed_on or wrappers.has_passed_calls_on(self.asked_model)
        reported = None if repeats else reply.reported()
        billed = bool(self.exchange.requests or (reported and reported.usage))
        if billed or (self.passed_on and not record.requests):
            wrappers.learn(self.asked_model, wraps=not billed)
        if billed:
            self.span = self.span or program.spans.start_call(record, self.request.site.place.span)
            self._meter.start(self.demand.output_tokens)
            program.guard.count_unheld(self.ticket)
        elif record.requests:
            return True
        elif not self.is_wrapper:
            program.report(record, None, ())  # ends the hold that the spool has
            if self.span is not None:
                self.span.end()
        return billed

    def _conclude(
        self, reply: Reply, error: BaseException | None, stop: BudgetExceeded | None
    ) -> BudgetExceeded | None:
        record, ticket, guard = self.record, self.ticket, self.program.guard
        sent = self._meter.sent_at is not None
        if sent:
            cost, unknown = self._meter.charge_last(self.exchange, reply, error)
            guard.settle(ticket, cost, unknown=unknown)
            if ticket.limited_by is not None and stop is None:
                stop = self._check_length(cost[3])
        if record.operation == "chat" and record.requests:
            stop = self._read_chat_reply(reply if error is None else Reply(), stop)
        if stop is not None:
            mark_stopped(record, stop, sent=sent)
            stop.partial = reply.partial() if sent else stop.partial
        elif error is not None or self.request.shaped_by is not None:
            outcomes.note_ending(record, error, self.request.shaped_by)
        if ticket.crossed or ticket.run.crossed or ticket.plan.watched:
            outcomes.note_crossings(record, ticket, self.demand.messages)
        self.program.report(record, self.span, ticket.budgets)
        return stop

    def _check_length(self, output_tokens: int) -> BudgetExceeded | None:
        if self._meter.hit_limit and self.model is not self.asked_model:
            return self.cut()
        too_long = output_tokens > self.ticket.output_limit * self.demand.replies
        if too_long and not self.interruption.is_stream:
            model = self.record.labels["model"]
            faults.warn_once(
                ("overrun", model),
                f"{model} wrote more than a limit allowed: its server ignores output limits, or "
                "its client has none. Only a streamed reply of it can be cut",
            )
        return None

    def _read_chat_reply(self, reply: Reply, stop: BudgetExceeded | None) -> BudgetExceeded | None:
        """Describe the call for the audit, and stop a reply that asks for one repeat too many."""
        ticket, guard = self.ticket, self.program.guard
        is_heard = self.span is not None or guard.fleet is not None
        counts_tools = stop is None and (ticket.budgets or "tool_repeats" in ticket.plan.counts)
        message = reply.gist(with_tools=bool(counts_tools)) if is_heard or counts_tools else None
        if is_heard:
            place, branch = self.request.site.place, bool(ticket.branches)
            key = guard.hash_key
            outcomes.note_shape(self.record, key, self._prompt, message, place, branch=branch)
        if counts_tools and message is not None:
            try:
                loops.count_requested_tools(self.program, ticket, message, self._prompt.messages)
            except BudgetExceeded as repeat:
                return repeat
        return stop
