"""Dependencies that give a route its collector and check the bearer token."""

from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBearer

from spendfuse.settings import Role
from spendfuse_collector.service import Collector


async def collector_of(request: Request) -> Collector:
    collector: Collector = request.app.state.collector
    return collector


def role_of(request: Request) -> Role:
    """The role of the request's bearer token, or 401."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    collector: Collector = request.app.state.collector
    role = collector.tokens.role_of(token.strip()) if scheme.lower() == "bearer" else None
    if role is None:
        raise HTTPException(
            401,
            "the token is missing or wrong; send Authorization: Bearer <token>",
            {"WWW-Authenticate": "Bearer"},
        )
    return role


class RequireToken(HTTPBearer):
    """Lets in a token of the role, or an admin's, and gives the role that it has."""

    def __init__(self, role: Role) -> None:
        super().__init__(scheme_name=f"{role}_token", description=f"The {role} or admin token.")
        self.role = role

    async def __call__(self, request: Request) -> Role:  # type: ignore[override]
        role = role_of(request)
        if role not in (self.role, "admin"):
            raise HTTPException(403, f"this needs the {self.role} token, not the {role} token")
        return role


CollectorDep = Annotated[Collector, Depends(collector_of)]
App = Annotated[Role, Depends(RequireToken("app"))]
Read = Annotated[Role, Depends(RequireToken("read"))]
Admin = Annotated[Role, Depends(RequireToken("admin"))]
