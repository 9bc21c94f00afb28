"""`uncached_prefix`: a long, stable start of the prompt that is paid at the full rate."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from spendfuse.wire.shape import PREFIX_SIZES, Shape
from spendfuse_collector.reports.audit.calls import Call, Place
from spendfuse_collector.reports.audit.findings import Finding, Tally
from spendfuse_collector.reports.audit.recent import BETWEEN_RUNS, Recent
from spendfuse_collector.store.entries import NANOSECONDS
from spendfuse_collector.words import counted

# The big providers cache nothing shorter, and may drop what hasn't been used for five minutes.
_LEAST_TOKENS = 1_024
_CACHE_LIFE_NS = 300 * NANOSECONDS
_LEAST_CALLS = 2

_CODE_BY_PROVIDER = {
    "anthropic": (
        'SystemMessage([{"type": "text", "text": prefix, "cache_control": {"type": "ephemeral"}}])'
    ),
    "openai": 'llm.bind(prompt_cache_key="one-name-for-this-prefix")',
    "google": "ChatGoogleGenerativeAI(model=model, cached_content=cache.name)",
    "aws": 'SystemMessage([{"type": "text", "text": prefix}, llm.create_cache_point()])',
}


@dataclass(slots=True)
class _Stage:
    missed: Tally = field(default_factory=Tally)
    cached_calls: int = 0
    saving_nano_usd: float = 0
    provider: str = ""


class UncachedPrefixes:
    def __init__(self) -> None:
        # By a prefix and its model: when it was last sent, and whether that was a repeat.
        self._sent: Recent[int, tuple[int, bool]] = Recent(BETWEEN_RUNS)
        self._stages: defaultdict[Place, _Stage] = defaultdict(_Stage)

    def add(self, call: Call, shape: Shape, *, repeats_conversation: bool) -> None:
        """A conversation that another kind has explained isn't counted as a stable prefix too."""
        entry = call.entry
        if entry.input_tokens < _LEAST_TOKENS or call.rates.cache_read >= call.rates.input:
            return
        prefixes = [(shape.fixed_size, shape.fixed_hash)]
        if not repeats_conversation:
            prefixes += zip(PREFIX_SIZES, shape.prefix_hashes, strict=False)
            if history := shape.history:  # few-shot examples
                size = shape.fixed_size + history.but_last_size
                prefixes.append((size, shape.fixed_hash ^ history.but_last_hash))

        model = hash(entry.labels.get("model"))
        longest, written = 0, False
        for size, prefix in prefixes:
            sent = self._sent.get(prefix ^ model)
            repeat = False
            if sent is not None and entry.started_ns - sent[0] < _CACHE_LIFE_NS:
                repeat = True
                if size > longest:
                    longest, written = size, sent[1]
            self._sent.put(prefix ^ model, (entry.ended_ns, repeat))
        if (tokens := call.tokens(longest)) >= _LEAST_TOKENS:
            self._count(call, tokens, written=written)

    def _count(self, call: Call, tokens: float, *, written: bool) -> None:
        stage, entry, rates = self._stages[call.place], call.entry, call.rates
        if entry.cache_read_tokens >= tokens / 2:
            stage.cached_calls += 1
            return
        tokens -= entry.cache_read_tokens
        stage.missed.add(entry.run_id, tokens, call.scale * tokens * rates.input)
        # The call before the first repeat would have paid extra, to write the cache.
        extra = 0 if written else rates.cache_write - rates.input
        stage.saving_nano_usd += call.scale * tokens * (rates.input - rates.cache_read - extra)
        stage.provider = entry.labels.get("provider", "")

    def findings(self) -> Iterator[Finding]:
        for place, stage in self._stages.items():
            missed = stage.missed
            # A working cache misses now and then.
            if missed.calls >= _LEAST_CALLS and missed.calls > stage.cached_calls:
                yield missed.finding(
                    "uncached_prefix",
                    place,
                    saving_nano_usd=stage.saving_nano_usd,
                    evidence=(
                        f"{counted(missed.calls, 'call')} began with about "
                        f"{missed.tokens / missed.calls:,.0f} tokens that had been sent in the "
                        "five minutes before, and did not read them from the provider's cache."
                    ),
                    fix="Turn on the provider's prompt cache for the part that doesn't change.",
                    code=_CODE_BY_PROVIDER.get(stage.provider),
                )
