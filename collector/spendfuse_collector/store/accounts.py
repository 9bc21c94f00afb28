"""Shared accounts: how they are named, locked, charged and listed."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    Select,
    and_,
    bindparam,
    case,
    cast,
    delete,
    false,
    func,
    or_,
    select,
    update,
)

from spendfuse.rules.measures import Measure
from spendfuse.rules.model import Key, Rule
from spendfuse.wire.leases import FOREVER, Bounds, limit_in_force
from spendfuse_collector.store.account_names import AccountName as AccountName
from spendfuse_collector.store.account_names import Series as Series
from spendfuse_collector.store.account_names import json_text
from spendfuse_collector.store.account_names import name_account as name_account
from spendfuse_collector.store.dialect import (
    for_update,
    is_among,
    present_values,
    upsert,
    write_rows,
)
from spendfuse_collector.store.leases import LeaseRow, read_leases
from spendfuse_collector.store.tables.budgets import accounts, leases, limits

EXHAUSTED_PERCENT = 95  # once a call has been refused

CHARGE_COLUMNS = tuple(accounts.c.keys())[:9]
_STATE = ("id", "spent", "rule_limit", "raised_limit", "refused_under", "exhausted")
_IS_LATER = "excluded.used_at >= accounts.used_at"
_LATEST = (
    f"rule_limit = CASE WHEN {_IS_LATER} THEN excluded.rule_limit ELSE accounts.rule_limit END,"
    f" used_at = CASE WHEN {_IS_LATER} THEN excluded.used_at ELSE accounts.used_at END"
)
_LOCK = "DO UPDATE SET spent = accounts.spent"
_ADD = f"DO UPDATE SET spent = accounts.spent + excluded.spent, {_LATEST}"


def exhausts(spent: int, limit: int, *, after_refusal: bool) -> bool:
    return spent * 100 >= limit * (EXHAUSTED_PERCENT if after_refusal else 100)


@dataclass(slots=True, eq=False)
class AccountRow:
    id: int
    spent: int = 0
    rule_limit: int | None = None  # None: the latest call's labels chose no limit on this measure
    raised_limit: int = 0
    refused_under: int | None = None
    exhausted: bool = False  # as last told to kills and alerts
    fixed_limit: int | None = None
    leases: list[LeaseRow] = field(default_factory=list)

    @property
    def limit(self) -> int | None:
        return None if self.rule_limit is None else self.limit_given(self.rule_limit)

    @property
    def held(self) -> int:
        return sum(lease.held for lease in self.leases)

    @property
    def is_exhausted(self) -> bool:
        return (limit := self.limit) is not None and self.is_exhausted_under(limit)

    def is_exhausted_under(self, limit: int) -> bool:
        return exhausts(self.spent, limit, after_refusal=self.refused_under == limit)

    def limit_given(self, rule_limit: int) -> int:
        return limit_in_force(rule_limit, self.fixed_limit, self.raised_limit)


@dataclass(slots=True)
class Charge:
    """What some calls add to one account."""

    name: AccountName
    amount: int
    rule_limit: int | None
    used_at: int


@dataclass(slots=True)
class AccountChange:
    """What one batch of spans did to one account."""

    rule: Rule
    key: Key
    window_start: int | None  # epoch seconds; None with no window
    window_end: int | None
    measure: Measure
    limit: int
    spent_before: int
    spent_after: int
    exhausted_before: bool
    exhausted_after: bool


def window_times(window: Bounds) -> tuple[datetime | None, datetime | None]:
    if window == FOREVER:
        return None, None
    return datetime.fromtimestamp(window[0], UTC), datetime.fromtimestamp(window[1], UTC)


def open_accounts(conn: Connection, charges: Sequence[Charge]) -> dict[int, AccountRow]:
    """Lock the accounts and read them with their leases. A missing one starts as its charge."""
    return _write(conn, charges, _LOCK)


def charge_accounts(conn: Connection, charges: Sequence[Charge]) -> dict[int, AccountRow]:
    """As `open_accounts`, having added the charges."""
    return _write(conn, charges, _ADD)


def charge_row(charge: Charge) -> tuple[Any, ...]:
    """The values of `CHARGE_COLUMNS`."""
    series, _, window, account_id, limit_id, key_json = charge.name
    figures = charge.amount, charge.rule_limit, charge.used_at
    return (account_id, limit_id, series.tag, key_json, *window, *figures)


def _write(conn: Connection, charges: Sequence[Charge], on_conflict: str) -> dict[int, AccountRow]:
    if not charges:
        return {}
    given = sorted(map(charge_row, charges))
    rows = write_rows(conn, accounts, CHARGE_COLUMNS, given, on_conflict, _STATE)
    found = {row[0]: AccountRow(*row) for row in rows}
    # Most accounts have no limit of their own, and new ones have no leases.
    limit_ids = [charge.name.limit_id for charge in charges]
    present = present_values(conn, [(limits.c.id, limit_ids), (leases.c.account_id, [*found])])
    if present:
        fixed: dict[int, int] = {}
        for page in _pages([*present.intersection(limit_ids)]):
            query = select(limits).where(is_among(conn, limits.c.id, page))
            fixed.update(conn.execute(query).all())
        for charge in charges:
            found[charge.name.id].fixed_limit = fixed.get(charge.name.limit_id)
        _add_leases(conn, {account_id: found[account_id] for account_id in present & found.keys()})
    return found


def _add_leases(conn: Connection, found: Mapping[int, AccountRow]) -> None:
    for page in _pages(list(found)):
        for lease in read_leases(conn, page):
            found[lease.account_id].leases.append(lease)


def _pages(ids: Sequence[int]) -> Iterator[Sequence[int]]:
    """SQLite takes only so many parameters."""
    return (ids[start : start + 10_000] for start in range(0, len(ids), 10_000))


def write_marks(conn: Connection, rows: Sequence[AccountRow]) -> None:
    """Store what `charge_accounts` doesn't."""
    if rows:
        marks = [
            {"account": row.id, **{name: getattr(row, name) for name in _STATE[3:]}} for row in rows
        ]
        conn.execute(update(accounts).where(accounts.c.id == bindparam("account")), marks)


def write_fixed_limit(conn: Connection, name: AccountName, amount: int | None) -> None:
    if amount is None:
        conn.execute(delete(limits).where(limits.c.id == name.limit_id))
    else:
        upsert(conn, limits, ("id", "amount"), [(name.limit_id, amount)], replace=["amount"])


def write_rule_limit(conn: Connection, series: Series, window: Bounds, amount: int) -> None:
    """One limit for all the accounts of a window."""
    other = _in_window(series, window) & accounts.c.rule_limit.is_distinct_from(amount)
    in_order = for_update(select(accounts.c.id).where(other).order_by(accounts.c.id))
    conn.execute(update(accounts).where(accounts.c.id.in_(in_order)).values(rule_limit=amount))


class Found(NamedTuple):
    """An account that a query came upon. Its rule may have been removed since."""

    row: AccountRow
    tag: str
    key_values: list[str]
    window: Bounds


_FOUND = select(
    *(accounts.c[name] for name in _STATE),
    limits.c.amount,
    *(accounts.c[name] for name in ("tag", "key", "window_start", "window_end")),
).select_from(accounts.outerjoin(limits, limits.c.id == accounts.c.limit_id))


def find_accounts(conn: Connection, ids: Sequence[int], *, lock: bool) -> list[Found]:
    """The accounts that exist, with their leases. Sort the ids if they are to be locked."""
    found = []
    for page in _pages(ids):
        query = _FOUND.where(is_among(conn, accounts.c.id, page)).order_by(accounts.c.id)
        found += _find(conn, query.with_for_update(of=accounts) if lock else query)
    return found


def fullest_accounts(
    conn: Connection, windows: Mapping[Series, Bounds], search: str, limit: int, offset: int
) -> list[Found]:
    """One page of the accounts whose rule's name or `label=value` has the text in it."""
    base = func.coalesce(limits.c.amount, accounts.c.rule_limit)
    in_force = case((accounts.c.raised_limit > base, accounts.c.raised_limit), else_=base)
    fullness = case((in_force == 0, 1.0), else_=cast(accounts.c.spent, Double) / in_force)
    wanted = (_in_window(s, window) & _mentions(s, search) for s, window in windows.items())
    query = _FOUND.where(or_(false(), *wanted), accounts.c.rule_limit.is_not(None))
    return _find(conn, query.order_by(fullness.desc(), accounts.c.id).limit(limit).offset(offset))


def _in_window(series: Series, window: Bounds) -> ColumnElement[bool]:
    return (accounts.c.tag == series.tag) & (accounts.c.window_start == window[0])


def _mentions(series: Series, search: str) -> ColumnElement[bool]:
    label, equals, value = search.partition("=")
    if search.casefold() in series.rule.name.casefold():
        return ~false()
    by_label = equals and label in series.rule.key_labels
    text = json_text(value)[:-1] if by_label else json_text(search)[1:-1]
    return accounts.c.key.icontains(text, autoescape=True)


def _find(conn: Connection, query: Select[*tuple[Any, ...]]) -> list[Found]:
    found = [
        Found(AccountRow(*row[:7]), row.tag, json.loads(row.key), (row[-2], row[-1]))
        for row in conn.execute(query).all()
    ]
    _add_leases(conn, {account.row.id: account.row for account in found})
    return found


def forget_accounts(
    conn: Connection, *, ended_before: float, idle_tags: Sequence[str], idle_before: float
) -> bool:
    """Delete some accounts of past windows and idle sessions. True if there may be more."""
    ended = and_(accounts.c.window_end > 0, accounts.c.window_end < int(ended_before))
    idle = and_(accounts.c.tag.in_(idle_tags), accounts.c.used_at < int(idle_before))
    page = 2000
    query = for_update(select(accounts.c.id).where(ended | idle).limit(page), skip_locked=True)
    ids = conn.scalars(query).all()
    conn.execute(delete(leases).where(is_among(conn, leases.c.account_id, ids)))
    conn.execute(delete(accounts).where(is_among(conn, accounts.c.id, ids)))
    return len(ids) == page
