"""What a process and its collector say to each other about credit.

Every figure is a running total or a whole state, so a lost or repeated message does no harm.
"""

from __future__ import annotations

import zlib
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field

from spendfuse.rules.measures import MAX_AMOUNT, Measure
from spendfuse.rules.model import Rule

LEASES_PATH = "/v1/leases"  # POST a `Message`, get a `Reply`
FAREWELL_PATH = "/v1/leases/farewell"  # POST a `Farewell`, get 204

HEARTBEAT_SECONDS = 10.0
SILENT_SECONDS = 30.0  # after which waiters count a holder's credit as spent
MAX_LEASES_PER_MESSAGE = 512
MAX_ASKS_PER_MESSAGE = 512

# Leases whose holders are to report at once, each as (holder, lease number, seq last heard).
Recalls = tuple[tuple[str, int, int], ...]

# A window's start and end in epoch seconds.
Bounds = tuple[int, int]
FOREVER: Bounds = (0, 0)

_Amount = Annotated[int, Field(ge=0, le=MAX_AMOUNT)]
_Holder = Annotated[str, Field(pattern=r"^[0-9a-f]{1,32}$")]
_Text = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=4096)]


class Report(BaseModel):
    """One lease, as its holder has it."""

    number: _Amount  # the holder's own; never used twice
    tag: _Text  # see `account_tag`
    key: Annotated[tuple[tuple[_Text, _Text], ...], Field(max_length=64)]
    window_start: _Amount | None  # None until the collector has picked the window
    limit: _Amount  # what the latest call's labels chose
    spent: _Amount
    kept: _Amount
    held: _Amount
    ceiling: _Amount  # already lowered: the holder won't pass it without a new grant
    peak: _Amount = 0  # the most that its calls have lately held at once
    headroom: _Amount = 0  # wanted beyond that
    closing: bool = False


class Ask(BaseModel):
    """A waiting call. It gets all that it needs, or nothing."""

    age_seconds: Annotated[float, Field(ge=0, le=1e9)]
    # Each is (lease number, limit, amount).
    needs: Annotated[list[tuple[_Amount, _Amount, _Amount]], Field(max_length=512)]


class Message(BaseModel):
    holder: _Holder
    seq: _Amount
    leases: Annotated[list[Report], Field(max_length=MAX_LEASES_PER_MESSAGE)] = []
    asks: Annotated[list[Ask], Field(max_length=MAX_ASKS_PER_MESSAGE)] = []  # oldest first
    dropped_calls: _Amount = 0


class Grant(BaseModel):
    """One lease, as the collector has it now."""

    number: int
    window: Bounds
    valid_seconds: float | None
    ceiling: int
    others_spent: int  # gone for good, apart from this lease's own
    others_taken: int  # that, and the credit that others hold
    fixed_limit: int | None  # set through the API
    raised_limit: int  # for this window; 0 if not raised
    scarce: bool  # keep no credit that no call holds
    retry_seconds: float  # before asking for the same again


class Reply(BaseModel):
    """Says nothing of a lease whose rule the collector doesn't have."""

    seq: int
    grants: list[Grant] = []
    ended: list[int] = []  # leases to be replaced by new ones


class Farewell(BaseModel):
    """A holder is gone and the ledger has its every call, so the rest of its credit is free."""

    holder: _Holder
    # By lease number, what calls with an unknown outcome may have cost beyond their estimates.
    kept: Annotated[list[tuple[_Amount, _Amount]], Field(max_length=100_000)] = []
    dropped_calls: _Amount = 0
    # False if calls may be missing from the ledger: the credit then stays held.
    complete: bool = True


class LeaseName(NamedTuple):
    """How a span names the lease that paid for it."""

    tag: str
    window_start: int
    holder: str
    number: int

    def __str__(self) -> str:
        return f"{self.tag} {self.window_start} {self.holder} {self.number}"

    @classmethod
    def parse(cls, text: str) -> LeaseName:
        """Raises ValueError."""
        tag, window_start, holder, number = text.split(" ")
        return cls(tag, int(window_start), holder, int(number))


def account_tag(rule: Rule, measure: Measure) -> str:
    """Stands for the accounts of one rule and measure. An edit that makes new ones changes it."""
    zone = rule.timezone if rule.window else ""
    identity = "\0".join((rule.name, measure, rule.window or "", zone, *rule.key_labels))
    return f"{zlib.crc32(identity.encode()):08x}"


def limit_in_force(rule_limit: int, fixed_limit: int | None, raised_limit: int) -> int:
    return max(rule_limit if fixed_limit is None else fixed_limit, raised_limit)
