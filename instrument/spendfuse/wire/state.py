"""The whole state that a collector pushes to programs, and the long poll that carries it."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, ConfigDict

from spendfuse.wire.kills import Kill
from spendfuse.wire.leases import Recalls

# GET, with `process`, `service`, `applied` (a version) and `seen` (the last answer's ETag).
# The answer is a `State` as soon as it differs from the one seen, or 204 after `HOLD_SECONDS`.
STATE_PATH = "/v1/state"
# Under the 30 to 60 s after which load balancers drop an idle request.
HOLD_SECONDS = 20.0


class State(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    version: int  # rises with every change of rules or kills
    rules: dict[str, Any]  # `RuleSet.to_wire()`
    kills: tuple[Kill, ...]
    recalls: Recalls  # in order; a process is sent only its own
    hash_key: str  # hex; makes prompt hashes comparable across the fleet

    def without_expired_kills(self) -> State:
        """By this machine's clock, for when the database's can't be asked."""
        now = datetime.now(UTC)
        kills = tuple(k for k in self.kills if k.expires_at is None or k.expires_at > now)
        return self.model_copy(update={"kills": kills})
