"""What the loopback provider is told to answer and what it bills, apart from Spendfuse's code."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle, islice

# Nano-dollars a token: input, output, input read from the cache.
RATES = {
    "gpt-4o": (2_500, 10_000, 1_250),
    "gpt-4o-mini": (150, 600, 75),
    "gpt-3.5-turbo-instruct": (1_500, 2_000, 1_500),
    "text-embedding-3-small": (20, 0, 20),
    "claude-sonnet-4-6": (3_000, 15_000, 300),
    "claude-haiku-4-5": (1_000, 5_000, 100),
    "gemini-2.5-pro": (1_500, 7_500, 150),
    "gemini-2.5-flash": (300, 2_500, 30),
}
MEDIA_TOKENS = 800

_TOKEN = re.compile(r"[A-Za-z]{1,10}|\d{1,3}|[^\sA-Za-z\d]")
# Each word is one token, here and in o200k.
_SENTENCE = (
    "the customer asked about an order that was shipped last week and our support team will "
    "check with the warehouse before sending a refund or a new package to their home address"
)
_WORDS = _SENTENCE.split()


def count_tokens(text):
    return len(_TOKEN.findall(text))


@lru_cache(maxsize=256)
def prose(tokens, variant=0):
    """English of exactly this many tokens. Variants from 0 to 30 differ from each other."""
    return " ".join(islice(cycle(_WORDS), variant, variant + tokens))


@dataclass(frozen=True)
class Reply:
    """How to answer one request. The default costs $0.015 in output on each vendor's model."""

    tokens: int | None = None  # of output; the request's own limit cuts it short
    text: str | None = None  # instead of generated prose
    tool_calls: Sequence[tuple[str, dict]] = ()  # (name, arguments)
    status: int = 200  # any other is an error, and free
    error_message: str = "scripted error"
    delay_seconds: float = 0  # before the first byte; a plain call is billed even if abandoned
    chunk_tokens: int = 10
    chunk_seconds: float | None = None  # between chunks: none, or 0.002 when endless
    endless: bool = False  # streams to the request's limit, or until the client closes
    ignores_limit: bool = False
    stall_after_chunks: int | None = None  # then only keep-alives, until the client closes
    drop: bool = False  # bill, then close the connection: at once, or in place of a stall
    sends_usage: bool = True  # an OpenAI stream also has to ask for it
    input_tokens: int | None = None  # instead of counting the prompt
    cache_read_tokens: int = 0  # part of the input
    max_output_tokens: int | None = None  # a higher limit in the request gets a 400


@dataclass
class Request:
    """One request as the provider saw it. Times are `time.monotonic()`."""

    api: str  # openai, completions, embeddings, anthropic or google
    model: str
    body: dict
    stream: bool
    output_limit: int | None
    choices: int
    prompt_tokens: int
    number: int = 0
    status: int = 200
    # What is billed. Output grows as a stream is generated.
    input_tokens: int = 0
    cache_read_tokens: int = 0
    output_tokens: int = 0
    hit_limit: bool = False
    started_at: float = 0
    ended_at: float | None = None
    closed_at: float | None = None  # set if the client left before the reply's end

    def cost_nano_usd(self, rates):
        input_rate, output_rate, cache_rate = rates
        return (
            (self.input_tokens - self.cache_read_tokens) * input_rate
            + self.cache_read_tokens * cache_rate
            + self.output_tokens * output_rate
        )
