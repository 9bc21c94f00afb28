"""What `Database` asks of Postgres and of SQLite."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from sqlalchemy import Connection

T = TypeVar("T")


class Unavailable(Exception):
    """The database can't be used just now. The message says why, and holds no secret."""


class Backend(Protocol):
    description: str

    async def open(self) -> None: ...

    async def run(self, transaction: Callable[[Connection], T], *, writes: bool) -> T:
        """Call the function with a connection; raise `Unavailable` for a passing fault."""

    async def listen(self, on_topic: Callable[[str], None]) -> None:
        """Pass on the topics that other replicas notify, until cancelled."""

    async def close(self) -> None: ...
