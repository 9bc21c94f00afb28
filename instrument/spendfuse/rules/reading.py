"""Strict typed sections that take what people type and report every mistake at once."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, ClassVar, Self, TypeVar
from unicodedata import normalize

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from spendfuse.rules.measures import parse_duration_seconds
from spendfuse.rules.problems import Mistake, closest, listed, printable, quoted, unknown

Word = TypeVar("Word", bound=str)

SCALAR_SCHEMA: dict[str, Any] = {"type": ["string", "number"]}

_WORDING = {
    "missing": "`{key}` is missing",
    "dict_type": "expected `name: value` pairs here",
    "tuple_type": "expected a list here, each item starting with `- `",
    "string_type": "expected one value here, not a list or pairs",
}


def mistakes_in(error: ValidationError) -> list[Mistake]:
    mistakes = []
    for detail in error.errors(include_url=False, include_input=False, include_context=False):
        place = tuple(step for step in detail["loc"] if step != "[key]")
        message = detail["msg"].removeprefix("Value error, ")
        if wording := _WORDING.get(detail["type"]):
            message = wording.format(key=place[-1] if place else "")
        mistakes.append(Mistake(place, message))
    return mistakes


def reject(mistakes: Iterable[Mistake]) -> None:
    """From inside a validator, raise all these mistakes, if there are any."""
    details = [
        InitErrorDetails(
            type=PydanticCustomError("mistake", "{message}", {"message": message}),
            loc=tuple(printable(step) if isinstance(step, str) else step for step in place),
            input=None,
        )
        for place, message in mistakes
    ]
    if details:
        raise ValidationError.from_exception_data("rules", details, hide_input=True)


def fold(word: object) -> str:
    """A keyword without regard to letter case, or to `-` and spaces for `_`."""
    return re.sub(r"[-\s]+", "_", normalize("NFKC", str(word)).strip().lower())


def known_keys(
    pairs: Mapping[Any, Any], keys: Collection[Word], kind: str, hints: Mapping[str, str]
) -> tuple[dict[Word, Any], list[Mistake]]:
    """Sort pairs into those with one of `keys`, and mistakes."""
    by_name: dict[str, Word] = {key: key for key in keys}
    known: dict[Word, Any] = {}
    misspelt: dict[Word, Any] = {}
    mistakes = []
    for typed, value in pairs.items():
        name = fold(typed)
        if name in known:
            mistakes.append(Mistake((typed,), f"`{name}` is given twice; keep one"))
        elif name in by_name:
            known[by_name[name]] = value
        elif name in hints:
            mistakes.append(Mistake((typed,), f"unknown {kind} {quoted(typed)}: {hints[name]}"))
        else:
            mistakes.append(Mistake((str(typed),), unknown(kind, typed, keys)))
            if meant := closest(name, keys):
                misspelt[by_name[meant]] = value
    # Checking a misspelt key's value as what was meant saves a second round of mistakes.
    return misspelt | known, mistakes


class Section(BaseModel):
    """A mapping with fixed keys, in any letter case. An unknown key is a mistake."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        hide_input_in_errors=True,
        defer_build=True,
    )

    # What to say of keys that people reach for, where the nearest spelling would mislead.
    hints: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, typed: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(typed, cls):
            return handler(typed)
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        if not isinstance(typed, Mapping):
            raise ValueError(f"expected `key: value` pairs here, with the keys {listed(keys)}")
        known, mistakes = known_keys(typed, keys, "key", cls.hints)
        try:
            section = handler({key: value for key, value in known.items() if value is not None})
        except ValidationError as error:
            mistakes += mistakes_in(error)
        reject(mistakes)
        return section


def read_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        raise ValueError("expected one value here; put it in quotes if it is text")
    return str(value)


def read_list(value: object) -> list[Any]:
    """A list, or one item in place of a list."""
    return list(value) if isinstance(value, list | tuple) else [value]


def read_words(value: object) -> list[Any]:
    """As `read_list`, for items that hold no comma, so that `a, b` needs no brackets."""
    return (
        re.split(r"\s*,(?:\s+|(?=[^\W\d]))", value) if isinstance(value, str) else read_list(value)
    )


def keyword(kind: str, words: Collection[Word], **spellings: Word) -> Callable[[object], Word]:
    """Make a reader of one of `words`, in any letter case."""
    by_spelling = {str(word): word for word in words} | spellings

    def read(value: object) -> Word:
        if (word := by_spelling.get(fold(read_text(value)))) is None:
            raise ValueError(unknown(kind, value, words))
        return word

    return read


def keyword_schema(words: Collection[str], *spellings: str) -> WithJsonSchema:
    """Editors complete from the `enum`, and accept other spellings by the `pattern`."""
    any_case = (
        "".join(f"[{letter}{letter.upper()}]" for letter in word) for word in (*words, *spellings)
    )
    pattern = f"^({'|'.join(any_case)})$"
    return WithJsonSchema({"anyOf": [{"enum": [*words]}, {"type": "string", "pattern": pattern}]})


def one_or_list_schema(item: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _read_name(value: object) -> str:
    name = read_text(value).strip()
    if not name or len(name) > 500 or re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", name):
        raise ValueError("expected a name of 1 to 500 characters, on one line")
    return name


def _read_flag(value: object) -> bool:
    word = fold(read_text(value))
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError(f"{quoted(value)} is neither true nor false")
    return word in ("true", "yes", "on")


def _read_timezone(value: object) -> str:
    name = read_text(value).strip()
    if name.upper() in ("UTC", "Z"):
        return "UTC"
    if zone := _zones().get(name.lower().replace(" ", "_")):
        return zone
    cities = {zone.rpartition("/")[2].lower(): zone for zone in sorted(_zones().values())}
    city = name.rpartition("/")[2].lower().replace(" ", "_")
    meant = closest(city, [other for other in cities if other[:1] == city[:1]])
    advice = "use a name such as UTC, Europe/Berlin or America/New_York"
    # The names of fixed offsets have their sign reversed, so none is offered.
    if meant and not re.search(r"\d", name):
        advice = f"did you mean `{cities[meant]}`?"
    raise ValueError(f"unknown time zone {quoted(name)}: {advice}")


@cache
def _zones() -> dict[str, str]:
    # tzdata's index is far quicker to read than the system's folders, and the same on every host.
    names = files("tzdata").joinpath("zones").read_text(encoding="utf-8").split()
    return {name.lower(): name for name in names}


Name = Annotated[str, BeforeValidator(_read_name), WithJsonSchema(SCALAR_SCHEMA)]
Names = Annotated[
    tuple[Name, ...],
    BeforeValidator(read_words),
    WithJsonSchema(one_or_list_schema(SCALAR_SCHEMA)),
]
Flag = Annotated[bool, BeforeValidator(_read_flag)]
Timezone = Annotated[str, BeforeValidator(_read_timezone)]
Seconds = Annotated[float, BeforeValidator(parse_duration_seconds), WithJsonSchema(SCALAR_SCHEMA)]
