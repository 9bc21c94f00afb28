"""The metadata that every table is declared on."""

import importlib
import pkgutil

from sqlalchemy import BigInteger, Integer, MetaData, Text

metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "ix": "%(table_name)s_%(column_0_N_name)s_idx",
        "uq": "%(table_name)s_%(column_0_N_name)s_key",
        "fk": "%(table_name)s_%(column_0_N_name)s_fkey",
    }
)

# SQLite numbers rows by itself only under a key that is spelt INTEGER.
Serial = BigInteger().with_variant(Integer(), "sqlite")
# Compared by bytes, as SQLite and Python do: quicker than a locale, and the same everywhere.
Name = Text().with_variant(Text(collation="C"), "postgresql")


def declared_tables() -> MetaData:
    """The metadata, with every module of `tables` loaded."""
    package = importlib.import_module("spendfuse_collector.store.tables")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return metadata
