"""A request to a model, and the rules that change it instead of stopping it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from langchain_core.globals import get_llm_cache

from spendfuse import faults
from spendfuse.guard.plans import Claim, Plan
from spendfuse.guard.room import next_stand_in
from spendfuse.guard.tickets import Ticket
from spendfuse.langchain.clients import Client, with_model, with_output_limit
from spendfuse.langchain.descriptions import Description, description_of
from spendfuse.langchain.prompts import measure, prompt_options
from spendfuse.langchain.trimming import trim_history, trim_pasted_history

if TYPE_CHECKING:
    from spendfuse.langchain.places import Site
    from spendfuse.runtime import Runtime


class Request:
    """What the program asked of a model, as it will be passed on."""

    __slots__ = ("calls", "kwargs", "model", "program", "prompt", "shaped_by", "site", "stream")

    def __init__(
        self, program: Runtime, site: Site, model: Any, prompt: Any, kwargs: dict[str, Any]
    ) -> None:
        self.program = program
        self.site = site
        self.model = model
        self.prompt = prompt
        self.kwargs = kwargs
        self.calls = 0  # those that have come through LangChain's cache
        self.shaped_by: Claim | None = None
        self.stream: Callable[[], Any] | None = None  # a weak reference to the model's own stream

    def plan(self, description: Description) -> Plan:
        labels = {**self.site.labels, **description.labels}
        return self.program.guard.plan(description.operation, labels)

    def _judged(self) -> tuple[Client, Plan]:
        description = description_of(self.model, self.kwargs, self.program.policy.book)
        return description.client, self.plan(description)

    @faults.contained("checking downgrades")
    def stale_downgrades(self) -> Ticket | None:
        """The question to put to the collector before `shape`, if one may be needed."""
        _, plan = self._judged()
        if not any(claim.scope == "shared" for claim in plan.downgrades):
            return None
        question = Ticket(plan, self.site.place.run, None)
        question.only_stale = True
        return question

    @faults.contained("shaping a call")
    def shape(self, many: bool) -> None:
        """Downgrade and trim, on copies. With `many`, the prompt is a list of prompts."""
        client, plan = self._judged()
        tried: set[str] = set()
        while plan.downgrades and (found := self._stand_in(client, plan, tried)):
            self.shaped_by, stand_in = found
            self.model, self.kwargs = with_model(self.model, self.kwargs, stand_in)
            client, plan = self._judged()
        if plan.trims:
            trimmed = [self._trim(plan, each) for each in (self.prompt if many else [self.prompt])]
            self.prompt = trimmed if many else trimmed[0]
        if plan.trims and self._is_cached():
            self._keep_short_reply_apart(client, plan)

    @faults.contained("reporting a cache hit")
    def report_unsent(self, prompts: int) -> None:
        """Report the prompts that were answered without reaching the model."""
        if self.calls >= prompts:
            return
        if not self._is_cached():
            name = type(self.model).__name__
            faults.warn_once(
                name, f"{name} answered without passing Spendfuse's hooks, so it is NOT guarded"
            )
        program, place = self.program, self.site.place
        _, plan = self._judged()
        for _ in range(prompts - self.calls):
            call = program.new_call(plan, place.run)
            call.cost_source = "cache"
            if not self._is_cached():
                call.requests, call.cost_nano_usd, call.cost_source = 1, None, "unpriced"
            program.report(call, program.spans.start_call(call, place.span), ())

    def _stand_in(self, client: Client, plan: Plan, tried: set[str]) -> tuple[Claim, str] | None:
        question = Ticket(plan, self.site.place.run, None)
        return next_stand_in(self.program.guard, question, client.model, tried)

    def _trim(self, plan: Plan, prompt: Any) -> Any:
        tokens, count = plan.trims.get("input_tokens"), plan.trims.get("messages")
        if tokens is None and count is None:
            return prompt
        try:
            value = self.model._convert_input(prompt)
        except Exception:
            return prompt  # LangChain will say what is wrong with it
        if plan.operation != "chat":
            text = value.to_string()
            return self._trim_pasted(text, text, tokens) or prompt
        messages, options = value.to_messages(), prompt_options(self.model, self.kwargs)
        limits = (None if claim is None else claim.limit for claim in (tokens, count))
        kept = trim_history(messages, options, *limits)
        if kept is None:
            # One that can't be made to fit is refused at admission.
            longest = max(messages, key=lambda message: len(message.content), default=None)
            if longest is None or not (
                text := self._trim_pasted(messages, longest.content, tokens)
            ):
                return messages
            shorter = longest.model_copy(update={"content": text})
            return [shorter if message is longest else message for message in messages]
        if kept is not messages:
            self.shaped_by = count if count and len(kept) >= count.limit - 1 else tokens or count
        return kept

    def _trim_pasted(self, prompt: Any, text: object, tokens: Claim | None) -> str | None:
        if tokens is None or not isinstance(text, str):
            return None
        size = measure(prompt, prompt_options(self.model, self.kwargs)).estimate()
        shorter = trim_pasted_history(text, size - tokens.limit) if size > tokens.limit else None
        self.shaped_by = tokens if shorter else self.shaped_by
        return shorter

    def _is_cached(self) -> bool:
        cache = getattr(self.model, "cache", False)
        return get_llm_cache() is not None if cache in (None, True) else cache is not False

    def _keep_short_reply_apart(self, client: Client, plan: Plan) -> None:
        """A reply that a rule shortens must not be cached as the answer to the whole request."""
        cap = plan.trims.get("output_tokens")
        if "usd" in plan.trims or "tokens" in plan.trims:
            self.model = self.model.model_copy(update={"cache": False})
        elif cap and cap.limit < (client.output_limit or client.max_output_tokens) * client.n:
            limited = with_output_limit(self.model, self.kwargs, cap.limit // client.n)
            self.model, self.kwargs = limited or (self.model, self.kwargs)
