"""When the ledger's newest call ended."""

from sqlalchemy import Connection, select

from spendfuse_collector.store.entries import NANOSECONDS, to_nanoseconds
from spendfuse_collector.store.tables.ledger import calls


def newest_epoch_seconds(conn: Connection, before: float) -> int | None:
    ended = calls.c.ended_ns
    query = select(ended).where(ended < to_nanoseconds(before)).order_by(ended.desc()).limit(1)
    ended_ns: int | None = conn.scalar(query)
    return None if ended_ns is None else ended_ns // NANOSECONDS
