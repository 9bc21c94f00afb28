"""Who a request comes from, for the log of actions."""

from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends, Request

# Percent-encoded. It is the caller's own word: holders of the admin token are trusted.
ORIGIN_HEADER = "spendfuse-origin"


async def _origin_of(request: Request) -> str:
    if claimed := request.headers.get(ORIGIN_HEADER):
        return unquote(claimed)[:200]
    return f"api ({request.client.host})" if request.client else "api"


Origin = Annotated[str, Depends(_origin_of)]
