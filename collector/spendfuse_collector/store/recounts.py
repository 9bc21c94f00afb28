"""Corrects accounts to the ledger's totals, with no lock between the reading and the writing.

An account keeps the sum of all its corrections, and a correction names the new sum. So it counts
once, however late it is written, how often, and by how many replicas.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, select

from spendfuse_collector.store.accounts import CHARGE_COLUMNS, Charge, charge_row
from spendfuse_collector.store.dialect import is_among, write_rows
from spendfuse_collector.store.tables.budgets import accounts

Correction = tuple[Any, ...]

_COLUMNS = (*CHARGE_COLUMNS, "recounted")
_READ = select(accounts.c.id, accounts.c.spent, accounts.c.recounted, accounts.c.rule_limit)
_GROWTH = (
    "CASE WHEN excluded.recounted > accounts.recounted"
    " THEN excluded.recounted - accounts.recounted ELSE 0 END"
)
_CORRECT = (
    f"DO UPDATE SET rule_limit = excluded.rule_limit, spent = accounts.spent + {_GROWTH},"
    f" recounted = accounts.recounted + {_GROWTH}"
)


def find_corrections(conn: Connection, totals: Sequence[Charge]) -> list[Correction]:
    """For the accounts that differ. The ledger forgets old calls, so none is lowered."""
    query = _READ.where(is_among(conn, accounts.c.id, [total.name.id for total in totals]))
    stored = {row[0]: row[1:] for row in conn.execute(query).all()}
    corrections = []
    for total in totals:
        spent, recounted, rule_limit = stored.get(total.name.id, (0, 0, None))
        if total.amount > spent or total.rule_limit != rule_limit:
            recounted += max(0, total.amount - spent)
            corrections.append((*charge_row(total), recounted))
    return sorted(corrections)


def write_corrections(conn: Connection, corrections: Sequence[Correction]) -> None:
    write_rows(conn, accounts, _COLUMNS, corrections, _CORRECT)
