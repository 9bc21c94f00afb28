"""The spool and its replay, against a real collector."""

import errno
import os
import time
from decimal import Decimal

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spendfuse.guard.calls import Call
from spendfuse.link import spool as spool_module
from spendfuse.link.encoding import encode_hold, encode_request, encode_span
from spendfuse.link.export import Exporter
from spendfuse.link.replay import replay_spools, spool_status
from spendfuse.link.segments import WHOLE, segment_paths
from spendfuse.link.spool import Spool
from spendfuse.pricing.usage import Usage
from spendfuse.settings import Settings
from spendfuse.telemetry.attributes import call_attributes, fixed_attributes
from spendfuse.wire.leases import Farewell
from spendfuse_collector.budgets.leasing import ledger_gaps
from tests.support.fleet import ledger_usd

HOLDER = "0123456789abcdef"
CENT = 10_000_000


def a_call(number):
    now_ns = time.time_ns()
    call = Call("chat", {"model": "gpt-4o", "tenant": "acme"}, "run", 7, number, 0, now_ns)
    call.ended_ns, call.requests, call.usage, call.cost_nano_usd = now_ns, 1, Usage(5, 9), CENT
    call.estimate = (CENT // 10, 6, 5, 1, 1)
    return call


def begin(spool, number):
    spool.hold(number, encode_hold(a_call(number), time.time_ns()))


def make_calls(spool, numbers):
    for number in numbers:
        begin(spool, number)
        spool.add(number, encode_span(a_call(number)))


@pytest.fixture
def collector(start_collector):
    return start_collector()


@pytest.fixture
def settings(collector, tmp_path):
    return Settings(tmp_path, url=collector.url, app_token=collector.tokens["app"])


@pytest.fixture
def spool(settings, monkeypatch):
    monkeypatch.setattr(spool_module, "SEGMENT_BYTES", 4000)
    spool = Spool(settings.spool / HOLDER)
    yield spool
    spool.let_go()


def leave(settings, spool):
    Exporter(settings, spool).leave(Farewell(holder=HOLDER), time.monotonic() + 60)


def test_an_encoded_call_reads_back_as_its_attributes():
    call = a_call(3)
    call.leases, call.response_id, call.shape = ["a 0 b 1", "c 0 b 2"], "ré\udc80", "x" * 20_000
    request = ExportTraceServiceRequest.FromString(encode_request("app", [encode_span(call)] * 2))
    first, second = request.resource_spans[0].scope_spans[0].spans
    read = {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in first.attributes}
    read["spendfuse.leases"] = [value.string_value for value in read["spendfuse.leases"].values]
    assert read == fixed_attributes(call) | call_attributes(call) | {"gen_ai.response.id": "ré?"}
    assert (first.name, first.end_time_unix_nano, first) == ("chat gpt-4o", call.ended_ns, second)


def test_a_dead_process_s_calls_are_counted_once_however_often_they_are_sent(
    collector, settings, spool
):
    begin(spool, 1000)  # in flight through every segment
    make_calls(spool, range(1, 31))
    Exporter(settings, spool).flush(time.monotonic() + 60)
    make_calls(spool, range(31, 61))
    assert replay_spools(settings, 60)
    assert collector.total()["calls"] == 30  # a live process's spool is left alone

    spool.let_go()
    assert spool_status(settings.spool).orphaned == 1
    assert replay_spools(settings, 60)
    total = collector.total()
    assert (total["calls"], total["usd"], total["estimated_usd"]) == (61, "0.601", "0.001")
    assert not list(settings.spool.iterdir())


def test_a_spool_waits_for_a_collector_that_is_down(collector, settings, spool):
    make_calls(spool, range(1, 31))
    spool.let_go()
    collector.stop()
    assert not replay_spools(settings, 60)
    collector.start()
    assert replay_spools(settings, 60)
    assert collector.total()["calls"] == 30


def test_a_torn_last_record_is_skipped(collector, settings, spool):
    make_calls(spool, (1, 2))
    spool.let_go()
    [path] = segment_paths(spool.folder)
    os.truncate(path, path.stat().st_size - 5)
    assert replay_spools(settings, 60)
    assert (collector.total()["calls"], ledger_usd(collector)) == (2, Decimal("0.011"))
    assert collector.db_read(ledger_gaps).dropped_calls == 0


def test_damage_is_reported_and_spares_the_other_segments(collector, settings, spool):
    make_calls(spool, range(1, 31))
    spool.let_go()
    first = segment_paths(spool.folder)[0]
    first.write_bytes(first.read_bytes()[:2000].ljust(4000, b"\0"))
    assert replay_spools(settings, 60)
    assert 20 < collector.total()["calls"] < 30
    assert collector.db_read(ledger_gaps).dropped_calls > 0


def test_after_a_reboot_a_hold_is_not_trusted_to_be_in_flight(collector, settings, spool):
    make_calls(spool, [1])
    begin(spool, 2)
    spool.let_go()
    (spool.folder / WHOLE).write_text("another boot")
    assert replay_spools(settings, 60)
    assert collector.total()["calls"] == 1


def test_it_is_bounded_and_what_it_drops_is_counted(
    collector, settings, spool, monkeypatch, caplog
):
    monkeypatch.setattr(spool_module, "MAX_SEGMENTS_ON_DISK", 4)
    make_calls(spool, range(1, 201))
    assert sum(path.stat().st_size for path in spool.folder.iterdir()) < 4 * 5000
    leave(settings, spool)
    dropped_calls = collector.db_read(ledger_gaps).dropped_calls
    assert dropped_calls > 100
    assert collector.total()["calls"] + dropped_calls == 200
    assert caplog.text.count("will be missing") == 1


def test_a_folder_that_can_t_be_made_leaves_it_in_memory(collector, settings, spool, caplog):
    (settings.home / "spool").touch()
    make_calls(spool, range(1, 61))
    leave(settings, spool)
    assert collector.total()["calls"] == 60
    assert caplog.text.count("in memory only") == 1


@pytest.mark.parametrize("crashes", [False, True])
def test_a_disk_that_fills_up_counts_no_call_twice(
    collector, settings, spool, monkeypatch, caplog, crashes
):
    def full(file, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    make_calls(spool, [1])
    begin(spool, 2)
    monkeypatch.setattr(spool_module, "_write_all", full)
    make_calls(spool, range(2, 61 if not crashes else 3))
    if crashes:
        Exporter(settings, spool).flush(time.monotonic() + 60)
        spool.let_go()
        assert replay_spools(settings, 60)
    else:
        leave(settings, spool)
    assert collector.total()["calls"] == (2 if crashes else 60)
    assert caplog.text.count("No space left") == 1


def test_only_its_owner_can_read_it(settings, spool):
    make_calls(spool, [1])
    for path in (settings.spool, spool.folder, *segment_paths(spool.folder)):
        assert path.stat().st_mode & 0o077 == 0
