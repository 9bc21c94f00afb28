import pytest

from spendfuse.errors import ConfigurationError
from spendfuse_collector.store.database import Database, Unavailable
from spendfuse_collector.store.days import list_days, open_days
from spendfuse_collector.store.dialect import notify
from tests.support.postgres import free_port


async def test_a_failed_transaction_leaves_nothing_and_wakes_no_one(db):
    def fail(conn):
        for _ in range(2):
            open_days(conn, [2_000_000_700], "UTC")
        notify(conn, "topic")
        raise KeyError

    with pytest.raises(KeyError):
        await db.write(fail)

    assert db.signals.count("topic") == 0
    assert await db.read(list_days, None, None) == []
    await db.write(open_days, [2_000_000_700], "UTC")
    assert len(await db.read(list_days, None, None)) == 1


async def test_a_commit_wakes_other_replicas(postgres_url):
    async with Database(postgres_url) as one, Database(postgres_url) as other:
        for _ in range(300):  # the other may not be listening yet
            await one.write(notify, "topic")
            if await other.signals.wait("topic", 0.1, seen=0):
                break

        assert one.signals.count("topic") and other.signals.count("topic")


@pytest.mark.parametrize("url", ["mysql://u:hunter2@h/d", "hunter2", "sqlite://"])
def test_an_unknown_url_is_explained_and_not_quoted(url):
    with pytest.raises(ConfigurationError, match="must look like") as error:
        Database(url)

    assert "hunter2" not in str(error.value)


async def test_a_failure_to_connect_holds_no_password():
    with pytest.raises(Unavailable) as error:
        async with Database(f"postgresql://user:hunter2@127.0.0.1:{free_port()}/name"):
            pass

    assert "hunter2" not in str(error.value)
