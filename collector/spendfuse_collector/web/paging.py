"""One page of a long list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar

from fastapi import Query

T = TypeVar("T")

LAST_PAGE = 100_000
PageNumber = Annotated[int, Query(alias="page", ge=1, le=LAST_PAGE)]


@dataclass(frozen=True)
class Listing(Generic[T]):
    rows: Sequence[T]
    number: int
    has_more: bool


@dataclass(frozen=True)
class Paging:
    number: int
    size: int

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    @property
    def limit(self) -> int:
        """One more than fits, which tells whether another page follows."""
        return self.size + 1

    def listing(self, rows: Sequence[T]) -> Listing[T]:
        return Listing(rows[: self.size], self.number, len(rows) > self.size)
