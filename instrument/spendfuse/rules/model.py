"""Rules, typed."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
)

from spendfuse.rules.alerting import Alert, Receiver, read_url
from spendfuse.rules.labels import (
    BUILT_IN_LABELS,
    DEFAULT_LABEL_KEYS,
    LOCAL_SCOPES,
    Label,
    read_declared_label,
)
from spendfuse.rules.limits import (
    ACTIONS,
    Action,
    Limit,
    Scope,
    action_conflict,
    measure_conflict,
    scope_of,
)
from spendfuse.rules.matching import Match, matches
from spendfuse.rules.measures import MEASURES, Measure
from spendfuse.rules.prices import Price
from spendfuse.rules.problems import Mistake, listed
from spendfuse.rules.reading import (
    Name,
    Names,
    Seconds,
    Section,
    Timezone,
    keyword,
    keyword_schema,
    one_or_list_schema,
    read_words,
    reject,
)
from spendfuse.rules.windows import WINDOW_SPELLINGS, WINDOWS, Window

__all__ = ["Action", "Alert", "Key", "Override", "Price", "Rule", "RuleSet", "format_key"]

# The label values that tell one account of a rule from another; "" where the label is missing.
Key = tuple[tuple[str, str], ...]

DEFAULT_THRESHOLDS = (80, 100)
MAX_RULES = 1000
_DAY_SECONDS = 86_400


def _with_label_spellings(match: Match) -> Match:
    """Spendfuse writes a provider, and Python's True and False, in lower case."""
    for label, globs in match.items():
        lower = (g.lower() for g in globs if label == "provider" or g.lower() in ("true", "false"))
        match[label] = tuple(dict.fromkeys((*globs, *lower)))
    return match


_Match = Annotated[Match, AfterValidator(_with_label_spellings)]
_Per = Annotated[
    tuple[Label, ...],
    BeforeValidator(read_words),
    WithJsonSchema(
        one_or_list_schema(
            {"anyOf": [{"enum": [*LOCAL_SCOPES, *BUILT_IN_LABELS]}, {"type": "string"}]}
        )
    ),
]
_Window = Annotated[
    Window,
    BeforeValidator(keyword("window", WINDOWS, **WINDOW_SPELLINGS)),
    keyword_schema(WINDOWS, *(word for word in WINDOW_SPELLINGS if word not in WINDOWS)),
]
_Action = Annotated[Action, BeforeValidator(keyword("action", ACTIONS)), keyword_schema(ACTIONS)]
_Offline = Annotated[
    Literal["block", "allow"],
    BeforeValidator(keyword("`offline` choice", ("block", "allow"))),
    keyword_schema(("block", "allow")),
]
_BaseUrl = Annotated[str, BeforeValidator(lambda url: read_url(url).rstrip("/"))]
_INSIDE_LIMIT: dict[str, str] = {
    measure: f"put it inside `limit: {{{measure}: ...}}`" for measure in MEASURES
}


def format_key(key: Key) -> str:
    """`tenant=acme, user=(none)`; `(none)` if it has no value at all, and "" for an empty key."""
    if key and not any(value for _, value in key):
        return "(none)"
    return ", ".join(f"{label}={value or '(none)'}" for label, value in key)


class Override(Section):
    """Another limit, for the calls that match."""

    hints: ClassVar = _INSIDE_LIMIT

    match: _Match
    limit: Limit


class Rule(Section):
    """A limit, the calls that it is about, and what happens when it is reached."""

    hints: ClassVar = {
        **_INSIDE_LIMIT,
        **dict.fromkeys(("scope", "by"), "did you mean `per`?"),
        **dict.fromkeys(("period", "reset", "every", "interval"), "did you mean `window`?"),
        **dict.fromkeys(("budget", "cap", "max"), "did you mean `limit`?"),
        **dict.fromkeys(("at", "forecast", "spike"), "it goes under `alert`"),
        **dict.fromkeys(BUILT_IN_LABELS, "a label goes under `match` or `per`"),
    }

    # In this order: a key is checked against the valid ones above it, to report every mistake.
    name: Name = Field(description="Unique. Renaming a rule starts new accounts.")
    per: _Per = Field((), description="What has an account of its own. Default: one for all.")
    match: _Match = Field({}, description="Label: a value, a glob or a list. Default: every call.")
    window: _Window | None = Field(None, description="When accounts reset. Default: never.")
    timezone: Timezone = Field("UTC", description="Of the window. Default: the file's.")
    action: _Action = Field("block", description="What happens at the limit.")
    limit: Limit = Field(description="The most that one account may use.")
    overrides: tuple[Override, ...] = Field((), description="The first that matches wins.")
    to: dict[Name, Name] = Field(
        {}, validate_default=True, description="For `downgrade`. Model: its stand-in."
    )
    max_wait_seconds: Seconds = Field(
        60.0, alias="max_wait", description="The longest wait in which nothing moves."
    )
    offline: _Offline | None = Field(None, description="While the collector is unreachable.")
    alert: Alert = Field({}, validate_default=True)

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def scope(self) -> Scope:
        return scope_of(self.per)

    @cached_property
    def is_local(self) -> bool:
        return self.scope != "shared"

    @cached_property
    def holds_money(self) -> bool:
        return self.action in ("block", "wait", "kill")

    @cached_property
    def measures(self) -> tuple[Measure, ...]:
        """Every measure that the rule or one of its overrides limits."""
        limits = (self.limit, *(override.limit for override in self.overrides))
        return tuple(dict.fromkeys(measure for limit in limits for measure in limit))

    @cached_property
    def key_labels(self) -> tuple[str, ...]:
        """The labels of an account's key. Tenants never share a user's or session's account."""
        labels = tuple(label for label in self.per if label not in LOCAL_SCOPES)
        if "tenant" not in labels and ("user" in labels or "session" in labels):
            return ("tenant", *labels)
        return labels

    def applies(self, labels: Mapping[str, str]) -> bool:
        return matches(self.match, labels)

    def limits_for(self, labels: Mapping[str, str]) -> dict[Measure, int]:
        """The first matching override's limits, and the rule's own for the measures it omits."""
        for override in self.overrides:
            if matches(override.match, labels):
                return self.limit | override.limit
        return self.limit

    def key_for(self, labels: Mapping[str, str]) -> Key:
        return tuple((label, labels.get(label, "")) for label in self.key_labels)

    def falls_back_to_run(self, labels: Mapping[str, str]) -> bool:
        return not self.is_local and "session" in self.per and not labels.get("session")

    @field_validator("name")
    @classmethod
    def _fits_in_a_url(cls, name: str) -> str:
        if len(name) > 100 or "/" in name or name in (".", ".."):
            raise ValueError("a rule's name has at most 100 characters, and no `/`")
        return name

    @field_validator("per")
    @classmethod
    def _has_one_scope(cls, per: tuple[str, ...]) -> tuple[str, ...]:
        if len(scopes := [f"`{scope}`" for scope in LOCAL_SCOPES if scope in per]) > 1:
            raise ValueError(f"{listed(scopes, 'and')} can't be combined; write a rule for each")
        return tuple(dict.fromkeys(per))

    @field_validator("window")
    @classmethod
    def _outlasts_a_call(cls, window: Window, info: ValidationInfo) -> Window:
        if "call" in info.data.get("per", ()):
            raise ValueError("`per: call` judges each call by itself, so it takes no `window`")
        return window

    @field_validator("action")
    @classmethod
    def _action_can_work(cls, action: Action, info: ValidationInfo) -> Action:
        if conflict := action_conflict(action, info.data):
            raise ValueError(conflict)
        return action

    @field_validator("overrides")
    @classmethod
    def _overrides_can_work(
        cls, overrides: tuple[Override, ...], info: ValidationInfo
    ) -> tuple[Override, ...]:
        reject(
            Mistake((position, "limit", measure), conflict)
            for position, override in enumerate(overrides)
            for measure in override.limit
            if (conflict := measure_conflict(measure, info.data))
        )
        return overrides

    @field_validator("to", mode="before")
    @classmethod
    def _goes_with_downgrade(cls, to: object, info: ValidationInfo) -> object:
        action = info.data.get("action")
        if action == "downgrade" and not (to and isinstance(to, Mapping)):
            raise ValueError("`downgrade` needs `to`, as in `to: {gpt-4o: gpt-4o-mini}`")
        if to and action not in ("downgrade", None):
            raise ValueError("`to` is for `action: downgrade`; receivers go in `alert: {to: ...}`")
        if isinstance(to, Mapping) and any("*" in str(model) for model in to):
            raise ValueError("`to` takes no globs; name each model as the program does")
        return to

    @field_validator("alert")
    @classmethod
    def _resolve_alert(cls, alert: Alert, info: ValidationInfo) -> Alert:
        reject(alert.conflicts(info.data))
        too_many_accounts = {*LOCAL_SCOPES, "session", "user"}.intersection(
            info.data.get("per", ())
        )
        if "at" in alert.model_fields_set or too_many_accounts:
            return alert
        return alert.model_copy(update={"at": DEFAULT_THRESHOLDS})


class RuleSet(Section):
    """A Spendfuse rules file."""

    hints: ClassVar = {
        **dict.fromkeys(("budgets", "limits"), "did you mean `rules`?"),
        **dict.fromkeys(("name", "per", "limit", "window"), "it belongs to a rule, under `rules`"),
        **dict.fromkeys(("slack", "webhook", "alerts"), "name it under `receivers`"),
    }

    timezone: Timezone = Field("UTC", description="Of calendar windows, reports and digests.")
    rules: tuple[Rule, ...] = Field((), description="Every rule that matches a call applies.")
    require: _Match = Field({}, description="Refuse a call that lacks these labels.")
    public_url: _BaseUrl | None = Field(None, description="The collector's, for links in alerts.")
    receivers: dict[Name, Receiver] = Field({}, description="Where alerts go, by name.")
    labels: dict[Annotated[str, BeforeValidator(read_declared_label)], Names] = Field(
        {}, description="Label: a metadata key to read it from, before the defaults."
    )
    providers: dict[_BaseUrl, Name] = Field({}, description="URL prefix: who bills for it.")
    prices: dict[Name, Price] = Field({}, description="Model: its USD per million tokens.")
    retention_seconds: Seconds = Field(
        90.0 * _DAY_SECONDS, alias="retention", description="How long single calls are kept."
    )

    def label_keys(self) -> dict[str, tuple[str, ...]]:
        """For each label that a program supplies, the metadata keys to try, in order."""
        own = dict.fromkeys(self.undeclared_labels(), ()) | self.labels
        return DEFAULT_LABEL_KEYS | {
            label: tuple(dict.fromkeys((*keys, *DEFAULT_LABEL_KEYS.get(label, (label,)))))
            for label, keys in own.items()
        }

    def used_labels(self) -> list[str]:
        """Those in `require`, `per` and `match`."""
        used = [*self.require]
        for rule in self.rules:
            used += [*rule.per, *rule.match]
            used += [label for override in rule.overrides for label in override.match]
        return [label for label in dict.fromkeys(used) if label not in LOCAL_SCOPES]

    def undeclared_labels(self) -> list[str]:
        known = {*BUILT_IN_LABELS, *self.labels}
        return [label for label in self.used_labels() if label not in known]

    def to_wire(self) -> dict[str, Any]:
        """JSON for programs and other replicas, in the file's own terms, without receivers."""
        wire = self.model_dump(
            mode="json", by_alias=True, exclude={"receivers"}, exclude_defaults=True
        )
        for rule, written in zip(self.rules, wire.get("rules", ()), strict=True):
            # What these default to depends on their surroundings, so they are always written.
            written["timezone"] = rule.timezone
            written.setdefault("alert", {}).setdefault("at", [])
        return wire

    @classmethod
    def from_wire(cls, wire: Mapping[str, Any]) -> Self:
        return cls.model_validate(wire)

    @field_validator("rules", mode="before")
    @classmethod
    def _are_not_too_many(cls, rules: object) -> object:
        if isinstance(rules, list) and len(rules) > MAX_RULES:
            raise ValueError(
                f"over {MAX_RULES:,} rules; one with `per` serves any number of tenants"
            )
        return rules

    @field_validator("rules")
    @classmethod
    def _inherit_timezone(cls, rules: tuple[Rule, ...], info: ValidationInfo) -> tuple[Rule, ...]:
        inherited = {"timezone": info.data.get("timezone", "UTC")}
        return tuple(
            rule if "timezone" in rule.model_fields_set else rule.model_copy(update=inherited)
            for rule in rules
        )

    @field_validator("retention_seconds")
    @classmethod
    def _keeps_a_day(cls, seconds: float) -> float:
        if seconds < _DAY_SECONDS:
            raise ValueError("`retention` is at least a day; write it in days, such as 90d")
        return seconds
