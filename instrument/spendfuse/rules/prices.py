"""An entry under `prices`: what a model costs where the price list doesn't say, or is wrong."""

from decimal import Decimal
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema, model_validator

from spendfuse.rules.measures import parse_amount, parse_usd
from spendfuse.rules.reading import SCALAR_SCHEMA, Name, Section

_MAX_USD_PER_MILLION = 1_000_000


def _read_rate(value: object) -> Decimal:
    rate = parse_usd(value)
    if rate > _MAX_USD_PER_MILLION:
        raise ValueError(f"`{value}` is too large for a price in USD per million tokens")
    return rate


def _read_output_limit(value: object) -> int:
    if not (tokens := parse_amount("output_tokens", value)):
        raise ValueError("a model's largest reply is at least 1 token")
    return tokens


Rate = Annotated[
    Decimal,
    BeforeValidator(_read_rate),
    PlainSerializer(str),
    WithJsonSchema(SCALAR_SCHEMA),
]
OutputLimit = Annotated[int, BeforeValidator(_read_output_limit), WithJsonSchema(SCALAR_SCHEMA)]


class Price(Section):
    """A model's rates, in USD per million tokens."""

    hints: ClassVar = {
        "prompt": "did you mean `input`?",
        "completion": "did you mean `output`?",
        "model": "did you mean `like`?",
    }

    like: Name | None = Field(None, description="A model to take the other figures from.")
    input: Rate | None = None
    output: Rate | None = None
    cache_read: Rate | None = None
    cache_write: Rate | None = None
    cache_write_1h: Rate | None = None
    max_output_tokens: OutputLimit | None = Field(None, description="The model's largest reply.")

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("a price needs `like: MODEL`, or `input` and `output`")
        return self
