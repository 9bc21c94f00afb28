"""What an alert can tell of. An alert's row stores one of these as JSON."""

from __future__ import annotations

from datetime import date, datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from spendfuse.rules.measures import Measure


class BaseEvent(BaseModel):
    model_config = ConfigDict(frozen=True)

    # With a rule, the alert goes to that rule's receivers and is grouped with its other alerts.
    rule: str | None = None


class AccountEvent(BaseEvent):
    rule: str
    key: tuple[tuple[str, str], ...]
    measure: Measure
    limit: int
    spent: int
    window_start: datetime | None = None
    resets_at: datetime | None = None

    @property
    def is_exhausted(self) -> bool:
        return self.spent >= self.limit


class ThresholdCrossed(AccountEvent):
    kind: Literal["threshold"] = "threshold"
    percent: float
    also_passed: tuple[float, ...] = ()  # lower thresholds that the same change crossed
    action: str

    @property
    def is_exhausted(self) -> bool:
        return self.percent >= 100


class Forecast(AccountEvent):
    kind: Literal["forecast"] = "forecast"
    projected: int  # by the end of the window
    runs_out_at: datetime


class Spike(AccountEvent):
    kind: Literal["spike"] = "spike"
    recent: int
    usual: int  # for a span as long as `recent`'s
    span_seconds: int


class Tally(BaseEvent):
    """Calls of one sort, counted since the last alert about them."""

    calls: int
    since: datetime
    repeated: bool = False  # an earlier alert told of the same thing
    latest_labels: dict[str, str] = {}
    latest_run_id: str | None = None
    tenants: dict[str, int] = {}  # the calls of the most affected


class CallsStopped(Tally):
    kind: Literal["stopped"] = "stopped"
    cause: str


class LocalThresholdCrossed(Tally):
    kind: Literal["local_threshold"] = "local_threshold"
    percent: float
    measure: str


class UnpricedModel(Tally):
    kind: Literal["unpriced"] = "unpriced"
    model: str
    refused: bool


class KillEvent(BaseEvent):
    kill_id: str
    match: dict[str, tuple[str, ...]]  # empty: everything
    reason: str
    origin: str  # who or what did it


class KillStarted(KillEvent):
    kind: Literal["kill"] = "kill"
    expires_at: datetime | None = None


class KillLifted(KillEvent):
    kind: Literal["resume"] = "resume"
    expired: bool = False


class LimitRaised(AccountEvent):
    """For one window only; `limit` is the new one."""

    kind: Literal["raise"] = "raise"
    previous_limit: int
    reason: str
    origin: str


class CreditStuck(AccountEvent):
    kind: Literal["stuck"] = "stuck"
    holder: str
    held: int
    silent_since: datetime


class Digest(BaseEvent):
    kind: Literal["digest"] = "digest"
    receiver: str
    day: date
    cost_nano_usd: int
    previous_cost_nano_usd: int
    month_cost_nano_usd: int
    calls: int
    refused: int
    unpriced: int
    top: dict[str, list[tuple[str, int]]]  # label: its dearest values, in nano-dollars
    fullest: list[AccountEvent]
    alerts: int
    undelivered: int


class Trial(BaseEvent):
    kind: Literal["test"] = "test"
    receiver: str


SpendEvent = ThresholdCrossed | Forecast | Spike
TallyEvent = CallsStopped | LocalThresholdCrossed | UnpricedModel

Event = (
    SpendEvent | TallyEvent | KillStarted | KillLifted | LimitRaised | CreditStuck | Digest | Trial
)

EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])
