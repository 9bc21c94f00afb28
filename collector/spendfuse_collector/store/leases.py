"""Leases and their holders, as the collector keeps them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from sqlalchemy import Connection, bindparam, delete, exists, func, select, true, tuple_

from spendfuse.rules.measures import MAX_AMOUNT
from spendfuse.wire.leases import HEARTBEAT_SECONDS, SILENT_SECONDS, Recalls
from spendfuse_collector.store.dialect import is_among, upsert, write_rows
from spendfuse_collector.store.tables.budgets import holders, leases

# Outdates every message, so that one that is still on its way reopens nothing.
FAREWELL_SEQ = MAX_AMOUNT + 1

_COLUMNS = tuple(leases.c.keys())
_KEY = (leases.c.account_id, leases.c.holder, leases.c.number)
_values = attrgetter(*_COLUMNS)
_WITH_HOLDER = leases.join(holders, holders.c.id == leases.c.holder)
_ROWS = select(leases, holders.c.heard_at).select_from(_WITH_HOLDER)
# More would only swell every process's state; the rest follow as these are answered.
_MAX_RECALLS = 2000


@dataclass(slots=True, eq=False)
class LeaseRow:
    """One process's running totals on one account. The fields follow the table's columns."""

    account_id: int
    holder: str
    number: int
    seq: int = 0
    ceiling: int = 0
    spent: int = 0  # as the holder last reported
    kept: int = 0
    charged: int = 0  # by the ledger, for the spans that name this lease
    released: int = 0  # the part of `kept` that a person has freed
    closed: bool = False
    scarce: bool = False  # the holder was told to keep no spare credit
    recalled: bool = False
    queued_amount: int = 0  # what its oldest waiting call needs
    queued_since: float = 0.0
    reported_at: float = 0.0
    heard_at: float = 0.0  # of its holder

    @property
    def held(self) -> int:
        """What may be spent, or has been, and is not in the ledger yet."""
        return max(0, self.ceiling - self.released - self.charged)

    @property
    def settled(self) -> bool:
        return self.closed and not self.held

    def is_silent(self, now: float) -> bool:
        return now - self.heard_at > SILENT_SECONDS

    def gone(self, now: float) -> int:
        """The part of `held` that waiting won't bring back."""
        if self.closed or self.is_silent(now):
            return self.held
        return max(0, self.spent + self.kept - self.released - self.charged)


@dataclass(frozen=True)
class Gaps:
    """Why the ledger may lack calls."""

    dropped_calls: int  # by programs whose spools overflowed
    lost_processes: int  # fell silent, and nobody has replayed a whole spool of theirs


def read_leases(conn: Connection, account_ids: Sequence[int]) -> list[LeaseRow]:
    query = _ROWS.where(is_among(conn, leases.c.account_id, account_ids))
    return [LeaseRow(*row) for row in conn.execute(query).all()]


def write_leases(conn: Connection, rows: Iterable[LeaseRow]) -> None:
    """Store the rows, and delete those that have nothing left to say."""
    standing, settled = [], []
    for row in rows:
        if row.settled:
            settled.append({"a": row.account_id, "h": row.holder, "n": row.number})
        else:
            standing.append(_values(row))
    upsert(conn, leases, _COLUMNS, standing, replace=_COLUMNS[len(_KEY) :])
    if settled:
        conn.execute(_DELETE, settled)


_DELETE = delete(leases).where(tuple_(*_KEY) == tuple_(*map(bindparam, "ahn")))


def hear_holder(
    conn: Connection, holder: str, seq: int, now: float, dropped_calls: int, *, gone: bool = False
) -> bool:
    """Lock a holder and note its message. False if a later one has been heard already."""
    if_later = (
        "DO UPDATE SET seq = excluded.seq, heard_at = excluded.heard_at, gone = excluded.gone,"
        " dropped_calls = excluded.dropped_calls WHERE excluded.seq > holders.seq"
        # One that speaks long after its farewell was taken for dead by mistake.
        f" OR (holders.seq = {FAREWELL_SEQ} AND excluded.seq < {FAREWELL_SEQ}"
        f" AND excluded.heard_at > holders.heard_at + {SILENT_SECONDS})"
    )
    row = (holder, seq, now, gone, dropped_calls)
    return bool(write_rows(conn, holders, holders.c.keys(), [row], if_later, returning=["seq"]))


def leased_account_ids(conn: Connection, holder: str) -> list[int]:
    query = select(leases.c.account_id).where(leases.c.holder == holder).distinct()
    return sorted(conn.scalars(query))


def stuck_account_ids(conn: Connection, now: float, *, or_kept: bool) -> list[int]:
    """Accounts with credit that a silent holder has, or also that an unknown outcome keeps."""
    stuck = (holders.c.heard_at < now - SILENT_SECONDS) & ~leases.c.closed
    if or_kept:
        stuck |= leases.c.kept > leases.c.released
    query = select(leases.c.account_id).select_from(_WITH_HOLDER).where(stuck).distinct()
    return sorted(conn.scalars(query))


def read_recalls(conn: Connection, now: float) -> Recalls:
    query = (
        select(leases.c.holder, leases.c.number, leases.c.seq)
        .select_from(_WITH_HOLDER)
        .where(leases.c.recalled == true(), holders.c.heard_at >= now - SILENT_SECONDS)
        .limit(_MAX_RECALLS)
    )
    return tuple(sorted(map(tuple, conn.execute(query))))


def read_gaps(conn: Connection, now: float, since: float) -> Gaps:
    # A holder's last call may come up to a heartbeat after it was last heard.
    recent = holders.c.heard_at >= since - HEARTBEAT_SECONDS
    dropped = select(holders.c.dropped_calls).where(recent, holders.c.dropped_calls > 0)
    silent = holders.c.heard_at < now - SILENT_SECONDS
    lost = select(func.count()).where(recent, silent, ~holders.c.gone)
    return Gaps(sum(conn.scalars(dropped)), conn.execute(lost).scalar_one())


def forget_holders(conn: Connection, heard_before: float) -> None:
    """Delete those that hold nothing and left no gap in the ledger."""
    conn.execute(
        delete(holders).where(
            holders.c.heard_at < heard_before,
            holders.c.gone,
            ~exists().where(leases.c.holder == holders.c.id),
        )
    )
