"""The bearer tokens that the collector accepts, and what each may do."""

from __future__ import annotations

import hashlib
import hmac
from dataclasses import dataclass
from pathlib import Path

from spendfuse.errors import ConfigurationError
from spendfuse.settings import ROLES, Role, local_tokens, token_variable


@dataclass(frozen=True, repr=False)
class Tokens:
    """Several of each role can be valid at once, so that they can be rotated."""

    app: tuple[str, ...]
    read: tuple[str, ...]
    admin: tuple[str, ...]

    @classmethod
    def from_environment(cls, home: Path) -> Tokens:
        """Each role's variable, a list with commas; else a token generated into the folder."""
        found = local_tokens(home, create=True)
        lists = {role: tuple(found[role].replace(",", " ").split()) for role in ROLES}
        roles: dict[str, Role] = {}
        for role, tokens in lists.items():
            if not tokens:
                raise ConfigurationError(f"{token_variable(role)} holds no token")
            for token in tokens:
                if (other := roles.setdefault(token, role)) != role:
                    raise ConfigurationError(
                        f"{token_variable(other)} and {token_variable(role)} hold the same token; "
                        "give each its own"
                    )
        return cls(lists["app"], lists["read"], lists["admin"])

    def role_of(self, token: str) -> Role | None:
        """Compares digests, and all of them, so that the time taken tells nothing."""
        offered, found = _digest(token), None
        for role in ROLES:
            for valid in getattr(self, role):
                if hmac.compare_digest(offered, _digest(valid)):
                    found = role
        return found


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
