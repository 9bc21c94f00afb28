"""What a program knows when its collector is away or won't have it."""

from datetime import UTC, datetime, timedelta

from spendfuse.wire.kills import Kill
from spendfuse.wire.state import State
from spendfuse_collector.control import jobs
from spendfuse_collector.store.database import Unavailable
from tests.support.collector import wait_until
from tests.support.fleet import shift_collector_clock

RULES = "rules: [{name: day, per: tenant, window: day, limit: {usd: 1}}]"


def test_a_process_that_starts_in_an_outage_has_the_last_rules_and_kills(start_collector, listen):
    collector = start_collector(RULES)
    kill_id = collector.admin.post("/v1/kills", json={"all": True}).json()["id"]
    path = listen(collector.url).settings.last_known
    wait_until(lambda: path.exists() and kill_id in path.read_text())
    collector.stop()

    later = listen(collector.url)

    assert (later.rule_names, later.kill_ids) == (["day"], [kill_id])
    assert path.stat().st_mode & 0o077 == 0
    collector.start()
    collector.admin.delete(f"/v1/kills/{kill_id}")
    wait_until(lambda: not later.kill_ids)


def test_a_timed_kill_ends_in_an_outage_too(start_collector, listen):
    collector = start_collector(RULES)
    first = listen(collector.url)
    path = first.settings.last_known
    wait_until(path.exists)
    collector.stop()
    soon = datetime.now(UTC) + timedelta(seconds=0.3)
    kills = (Kill("timed", {}, expires_at=soon), Kill("lasting", {"tenant": ("a",)}))
    state = State.model_validate_json(path.read_bytes()).model_copy(update={"kills": kills})
    path.write_text(state.model_dump_json())

    later = listen(collector.url)

    wait_until(lambda: later.kill_ids == ["lasting"])


def test_a_timed_kill_ends_while_only_the_database_is_down(start_collector, listen, monkeypatch):
    monkeypatch.setattr(jobs, "OUTAGE_SECONDS", 0.1)
    collector = start_collector(RULES)
    listener = listen(collector.url)
    collector.admin.post("/v1/kills", json={"match": {"tenant": "lasting"}})
    # The database's clock is behind, so that only the replica's can end the kill.
    shift_collector_clock(monkeypatch).offset_seconds -= 7200
    collector.admin.post("/v1/kills", json={"match": {"tenant": "timed"}, "for": "1h"})

    async def refuse(*arguments, **options):
        raise Unavailable("down")

    wait_until(lambda: collector.app.get("/v1/state").json()["version"] >= 3)
    monkeypatch.setattr(collector.collector.db, "_run", refuse)

    wait_until(lambda: listener.stops(tenant="lasting") and not listener.stops(tenant="timed"))
    wait_until(lambda: len(collector.app.get("/v1/state").json()["kills"]) == 1)


def test_a_wrong_token_is_named_and_another_collectors_rules_are_not_used(
    start_collector, listen, caplog
):
    wait_until(listen(start_collector(RULES).url).settings.last_known.exists)

    refused = listen(start_collector().url, token="wrong-secret", wait=False)

    wait_until(lambda: "refused this program's token: set SPENDFUSE_APP_TOKEN" in caplog.text)
    assert "wrong-secret" not in caplog.text
    assert not refused.guard.rules_known


def test_a_state_folder_that_cannot_be_written_stops_no_kill(start_collector, listen, tmp_path):
    (tmp_path / "file").touch()
    collector = start_collector(RULES)
    listener = listen(collector.url, home=tmp_path / "file" / "home")

    collector.admin.post("/v1/kills", json={"all": True})

    wait_until(listener.stops)
