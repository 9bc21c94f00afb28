"""The leases that their holders are asked to report, as part of the pushed state."""

from sqlalchemy import Connection

from spendfuse.wire.leases import Recalls
from spendfuse_collector.store.dialect import notify, now_epoch_seconds
from spendfuse_collector.store.leases import read_recalls


def current_recalls(conn: Connection) -> Recalls:
    return read_recalls(conn, now_epoch_seconds(conn))


def push_recalls(conn: Connection) -> None:
    notify(conn, "state")
