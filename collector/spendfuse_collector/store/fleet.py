"""The version of what programs are told, and which version each live process has applied."""

import secrets
from collections.abc import Collection, Mapping

from sqlalchemy import Connection, delete, func, select

from spendfuse_collector.store.dialect import insert, is_among, notify, now_epoch_seconds, upsert
from spendfuse_collector.store.tables.control import fleet, processes

STATE_TOPIC = "state"

_READ = select(fleet.c.version, fleet.c.hash_key)


def next_version(conn: Connection) -> int:
    """Raise the version, and lock it until the commit. Lock any accounts first."""
    notify(conn, STATE_TOPIC)
    statement = (
        insert(conn, fleet)
        .values(id=1, version=1, hash_key=secrets.token_hex(16))
        .on_conflict_do_update(index_elements=["id"], set_={"version": fleet.c.version + 1})
    )
    version: int = conn.execute(statement.returning(fleet.c.version)).scalar_one()
    return version


def version_and_hash_key(conn: Connection) -> tuple[int, str]:
    """Version 0 until the first change."""
    row = conn.execute(_READ).first()
    return (row.version, row.hash_key) if row else (0, "")


def record_processes(
    conn: Connection,
    live: Mapping[str, tuple[str, int]],
    gone: Collection[str],
    live_seconds: float,
) -> None:
    """`live` has each process's service and applied version. The silent ones are forgotten."""
    now = now_epoch_seconds(conn)
    columns = ("id", "service", "applied_version", "live_until")
    rows = sorted((process, *report, now + live_seconds) for process, report in live.items())
    upsert(conn, processes, columns, rows, replace=columns[1:])
    # A row that another replica is writing is not gone, and waiting for it could deadlock.
    ended = (
        select(processes.c.id)
        .where(is_among(conn, processes.c.id, list(gone)) | (processes.c.live_until < now))
        .with_for_update(skip_locked=True)
    )
    conn.execute(delete(processes).where(processes.c.id.in_(ended)))


def applied_versions(conn: Connection) -> list[tuple[int, int]]:
    """Each version that live processes are at, with how many."""
    statement = (
        select(processes.c.applied_version, func.count())
        .where(processes.c.live_until >= now_epoch_seconds(conn))
        .group_by(processes.c.applied_version)
    )
    return [(version, count) for version, count in conn.execute(statement)]
