"""The range of time and the label filters that reports take in their query."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Query, Request

from spendfuse_collector.api.auth import CollectorDep
from spendfuse_collector.reports.times import parse_time

MAX_QUERY_ITEMS = 200

_OWN_WORDS = ("by", "since", "until", "limit", "offset")
_TIME = "`7d`, `today`, `2027-01-31` or an ISO 8601 time; with no offset, in the rules' time zone."


@dataclass(frozen=True)
class Selection:
    since: float | None
    until: float | None
    where: dict[str, list[str]]


@contextlib.contextmanager
def bad_request() -> Iterator[None]:
    """Answer 400 with the text of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


async def _selection(
    request: Request,
    collector: CollectorDep,
    since: Annotated[str, Query(description=f"Inclusive. {_TIME}", max_length=100)] = "",
    until: Annotated[str, Query(description=f"Exclusive. {_TIME}", max_length=100)] = "",
) -> Selection:
    now, items = time.time(), request.query_params.multi_items()
    if len(items) > MAX_QUERY_ITEMS:
        raise HTTPException(400, f"a query may have {MAX_QUERY_ITEMS} parameters")
    with bad_request():
        start, end = (
            parse_time(text, collector.rules.timezone, now) if text else None
            for text in (since, until)
        )
    if start is not None and end is not None and start > end:
        raise HTTPException(400, "`since` is after `until`")
    where: dict[str, list[str]] = {}
    for name, value in items:
        if name not in _OWN_WORDS:
            where.setdefault(name, []).append("" if value == "(none)" else value)
    return Selection(start, end, where)


SelectionDep = Annotated[Selection, Depends(_selection)]
