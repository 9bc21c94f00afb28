"""A rule's `alert`, and the receivers that alerts go to."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import time
from typing import Annotated, Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from spendfuse.rules.limits import scope_of
from spendfuse.rules.measures import parse_number
from spendfuse.rules.problems import Mistake, listed, quoted
from spendfuse.rules.reading import (
    SCALAR_SCHEMA,
    Flag,
    Names,
    Section,
    one_or_list_schema,
    read_text,
    read_words,
)

VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)


class UnsetVariableError(LookupError):
    """A receiver needs an environment variable that is unset or empty. The message names it."""


@dataclass(frozen=True)
class Secret:
    """Text that never prints. Any `${VARIABLE}` in it is read from the environment on use."""

    template: str = field(repr=False)

    def unset_variables(self) -> list[str]:
        return [name for name in VARIABLE.findall(self.template) if not os.environ.get(name)]

    def reveal(self) -> str:
        if unset := self.unset_variables():
            raise UnsetVariableError(f"the environment has no {listed(unset)}")
        # A secret that was mounted from a file often ends in a newline.
        return VARIABLE.sub(lambda found: os.environ[found[1]].strip(), self.template)


def read_url(value: object) -> str:
    """Its message leaves the URL out, as it may be a secret."""
    url = read_text(value).strip()
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or " " in url or not url.isprintable():
        raise ValueError("expected a URL that starts with https:// or http://")
    return url


def _read_secret(value: object) -> Secret:
    if isinstance(value, Secret):
        return value
    template = read_text(value).strip()
    if not template:
        raise ValueError("this is empty; give a value, or remove the key")
    if "${" in VARIABLE.sub("", template) or re.fullmatch(r"\$[A-Z_][A-Z\d_]*", template):
        raise ValueError('write an environment variable as "${NAME}", with nothing else in braces')
    return Secret(template)


def _read_secret_url(value: object) -> Secret:
    secret = _read_secret(value)
    if not VARIABLE.match(secret.template):
        read_url(VARIABLE.sub("1", secret.template))
    return secret


def read_percent(value: object) -> float:
    text = read_text(value).strip()
    percent = parse_number(text.removesuffix("%"))
    if 0 < percent <= 1 and not text.endswith("%"):
        raise ValueError(f"`{text}` is ambiguous: write {float(percent * 100):g}% or {text}%")
    if not 0 < percent <= 1000 or 100 % percent.as_integer_ratio()[1]:
        raise ValueError(f"`{text}` must be from 0.01% to 1000%, with at most two decimals")
    return int(percent) if percent == int(percent) else float(percent)


def _read_percents(value: object) -> tuple[float, ...]:
    return tuple(sorted(set(map(read_percent, read_words(value)))))


def _read_spike(value: object) -> float | None:
    if read_text(value).strip().lower() in ("false", "no", "off"):
        return None
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?[xX\u00d7]?", read_text(value).strip())
    if not found or float(found[1]) <= 1:
        raise ValueError("`spike` is a multiple of the usual pace, above 1: for example 5x")
    return float(found[1])


def _read_time_of_day(value: object) -> time:
    text = read_text(value).strip().lower()
    if text in ("true", "yes", "on"):
        return time(9)
    if found := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)(?::00)?", text):
        return time(int(found[1]), int(found[2]))
    if found := re.fullmatch(r"(0?[1-9]|1[0-2])(?::([0-5]\d))? ?([ap])m", text):
        return time(int(found[1]) % 12 + (12 if found[3] == "p" else 0), int(found[2] or 0))
    raise ValueError(f"{quoted(value)} is not a time of day; write one such as 09:00")


SecretText = Annotated[Secret, PlainValidator(_read_secret, json_schema_input_type=str)]
SecretUrl = Annotated[Secret, PlainValidator(_read_secret_url, json_schema_input_type=str)]
_Spike = Annotated[float | None, BeforeValidator(_read_spike), WithJsonSchema(SCALAR_SCHEMA)]
Percents = Annotated[
    tuple[int | float, ...],
    BeforeValidator(_read_percents),
    PlainSerializer(lambda percents: [f"{percent:g}%" for percent in percents]),
    WithJsonSchema(one_or_list_schema(SCALAR_SCHEMA)),
]


class Alert(Section):
    """When a rule alerts, and whom."""

    hints: ClassVar = {
        **dict.fromkeys(("threshold", "thresholds"), "did you mean `at`?"),
        **dict.fromkeys(("receiver", "receivers", "channel", "slack"), "did you mean `to`?"),
    }

    at: Percents = Field((), description="Shares of the limit; 100% means exhausted.")
    to: Names = Field((), description="Receivers. Default: all of them.")
    forecast: Flag = Field(False, description="Warn when the pace will exhaust the window.")
    spike: _Spike = Field(None, description="Warn at this multiple of the usual pace, such as 5x.")

    @field_validator("to")
    @classmethod
    def _name_someone(cls, to: tuple[str, ...]) -> tuple[str, ...]:
        if not to:
            raise ValueError("`to` is empty: leave it out for every receiver, or use `at: []`")
        return tuple(dict.fromkeys(to))

    def conflicts(self, rule: Mapping[str, Any]) -> Iterator[Mistake]:
        """What can't work for a rule. `rule` holds those of its keys that are valid."""
        scope = scope_of(rule.get("per", ()))
        for key, wanted in (("forecast", self.forecast), ("spike", self.spike)):
            if wanted and scope != "shared":
                yield Mistake((key,), f"`{key}` is for shared rules, not for `per: {scope}`")
        if self.forecast and scope == "shared" and rule.get("window", "invalid") is None:
            yield Mistake(("forecast",), "`forecast` looks to the end of a `window`; add one")


class Slack(Section):
    """A Slack channel."""

    hints: ClassVar = {
        "url": "did you mean `webhook_url`?",
        "channel": "Slack ties the channel to the `webhook_url`",
    }

    webhook_url: SecretUrl = Field(description="The channel's incoming webhook.")
    signing_secret: SecretText | None = Field(None, description="For buttons, by signed request.")
    app_token: SecretText | None = Field(None, description="For buttons, by Socket Mode.")
    users: Names = Field((), description="The ids of the Slack users who may press buttons.")

    @model_validator(mode="after")
    def _buttons_have_users(self) -> Self:
        if (self.signing_secret or self.app_token) and not self.users:
            raise ValueError("buttons need `users`: the ids of the Slack users who may press them")
        if self.users and not (self.signing_secret or self.app_token):
            raise ValueError("`users` is for buttons, which need `signing_secret` or `app_token`")
        return self


class Webhook(Section):
    """Any service that takes Standard Webhooks."""

    url: SecretUrl = Field(description="Where events are posted.")
    secret: SecretText | None = Field(None, description="Signs each event.")


class Receiver(Section):
    """One place that alerts go to."""

    hints: ClassVar = {
        "webhook_url": "it goes under `slack`",
        "url": "it goes under `webhook`",
        **dict.fromkeys(("email", "pagerduty", "teams"), "receivers are `slack` or `webhook`"),
    }

    slack: Slack | None = None
    webhook: Webhook | None = None
    digest: (
        Annotated[time, BeforeValidator(_read_time_of_day), WithJsonSchema({"type": "string"})]
        | None
    ) = Field(None, description="The time of a daily summary, in the file's time zone: 09:00.")

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if (self.slack is None) == (self.webhook is None):
            raise ValueError("a receiver has either `slack` or `webhook`; use two for both")
        return self

    def unset_variables(self) -> list[str]:
        values: list[Any] = [value for _, value in self.slack or self.webhook or ()]
        secrets = [value for value in values if isinstance(value, Secret)]
        return [name for secret in secrets for name in secret.unset_variables()]
