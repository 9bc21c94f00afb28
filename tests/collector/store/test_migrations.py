import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect

from spendfuse.errors import ConfigurationError
from spendfuse_collector.store.migrations import VERSION_TABLE, alembic_config, migrate
from spendfuse_collector.store.schema import declared_tables


def stored_schema(conn):
    """The database's own words, which have what Alembic doesn't compare: keys, partial indexes."""
    if conn.dialect.name == "sqlite":
        rows = conn.exec_driver_sql("SELECT tbl_name, sql FROM sqlite_master WHERE sql NOT NULL")
        return {(table, *sorted(sql.replace(",", " ").split())) for table, sql in rows}
    return set(
        conn.exec_driver_sql(
            "SELECT tablename::text, indexdef FROM pg_indexes WHERE schemaname = 'public' "
            "UNION ALL SELECT table_name::text, concat_ws(' ', column_name, data_type, "
            "collation_name, column_default, is_nullable) FROM information_schema.columns "
            "WHERE table_schema = 'public'"
        )
    )


async def test_the_migrations_make_the_declared_tables_and_can_be_undone(db):
    def check(conn):
        context = MigrationContext.configure(conn, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, declared_tables()) == []
        migrated = stored_schema(conn)

        command.downgrade(alembic_config(conn), "base")
        assert inspect(conn).get_table_names() == [VERSION_TABLE]

        declared_tables().create_all(conn)
        assert stored_schema(conn) == migrated

    await db.write(check)


async def test_a_database_from_a_newer_version_is_left_alone(db):
    await db.write(lambda c: c.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))

    with pytest.raises(ConfigurationError, match="newer Spendfuse"):
        await db.write(migrate)
