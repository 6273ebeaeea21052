import os
import time
import zlib

import pytest

from npu.hardware.access.holder import held_clusters
from npu.hardware.spec import GIB, MIB
from npu.hardware.state.slots import Counters, LoadAverage, Process, SlotRecord
from npu.hardware.state.statefile import MAX_COUNT
from npu.hardware.state.usage import keep_totals, read_usage
from tests.support.cards import ONE_RUN, first_cluster, other_process, run_python, usage

SECOND_NS = 10**9
RUN_ONCE = "held_clusters(os.environ)[0].record(Counters(**ONE_RUN))"


@pytest.fixture
def first_slot(tmp_path, environ):
    return first_cluster(tmp_path).holders_folder / "slot-0"


def runs(state_dir):
    return usage(state_dir).counters.macs / ONE_RUN["macs"]


def test_counters_outlive_killed_holders_and_no_files_pile_up(tmp_path, environ, first_slot):
    for count in (1, 2, 3):
        with other_process(environ, RUN_ONCE) as process:
            assert runs(tmp_path) == count
            process.kill()
        assert runs(tmp_path) == count
    assert usage(tmp_path).holders == ()
    assert list(first_slot.parent.iterdir()) == [first_slot]


def test_kept_totals_outlive_a_spoiled_slot(tmp_path, environ, first_slot):
    run_python(environ, RUN_ONCE)
    keep_totals(first_cluster(tmp_path))
    first_slot.write_text("rubbish")
    assert runs(tmp_path) == 1
    first_slot.unlink()
    keep_totals(first_cluster(tmp_path))
    assert runs(tmp_path) == 1
    held_clusters(environ)[0].record(Counters(**ONE_RUN))
    assert runs(tmp_path) == 2


@pytest.mark.parametrize("slots", ["null", "[]", '{"slot-0": 1}', '{"slot-0": {"macs": "x"}}'])
def test_spoiled_totals_leave_the_slots_own_counters(tmp_path, environ, slots):
    totals = first_cluster(tmp_path).folder / "totals.json"
    totals.write_text(f'{{"version": 1, "slots": {slots}}}')
    held_clusters(environ)[0].record(Counters(**ONE_RUN))
    assert runs(tmp_path) == 1


def grow(path):
    path.touch()
    os.truncate(path, 8 * GIB)


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda path: path.write_bytes(b"\xff" * 512), id="noise"),
        pytest.param(lambda path: path.write_bytes(SlotRecord().pack()[:100]), id="truncated"),
        pytest.param(grow, id="grown"),
        pytest.param(os.mkfifo, id="fifo"),
        pytest.param(os.mkdir, id="folder"),
    ],
)
def test_rubbish_in_a_slot_stops_no_one(tmp_path, environ, first_slot, spoil):
    spoil(first_slot)
    assert usage(tmp_path).counters == Counters()
    held_clusters(environ)[0].reserve(100 * MIB, "weights")
    assert usage(tmp_path).reserved_bytes == 100 * MIB


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_in_a_slot_is_neither_read_nor_written(tmp_path, environ, first_slot, link):
    contents = SlotRecord(counters=Counters(macs=7)).pack()
    (tmp_path / "target").write_bytes(contents)
    link(tmp_path / "target", first_slot)
    held_clusters(environ)[0].record(Counters(**ONE_RUN))
    assert runs(tmp_path) == 1
    assert (tmp_path / "target").read_bytes() == contents


def test_a_live_holder_mends_its_truncated_slot(tmp_path, environ, first_slot):
    cluster = held_clusters(environ)[0]
    cluster.record(Counters(**ONE_RUN))
    os.truncate(first_slot, 0)
    cluster.record(Counters(**ONE_RUN))
    assert runs(tmp_path) == 2


def test_a_full_counter_stays_full_and_unknown_ones_are_handed_on(tmp_path, environ, first_slot):
    first_slot.write_bytes(SlotRecord(counters=Counters(macs=MAX_COUNT), spare=b"future").pack())
    held_clusters(environ)[0].record(Counters(**ONE_RUN))
    (holder,) = usage(tmp_path).holders
    assert holder.counters.macs == MAX_COUNT
    assert holder.spare.startswith(b"future")


def test_a_slot_has_the_documented_layout():
    def little(size, *values):
        return b"".join(value.to_bytes(size, "little") for value in values)

    one = bytes.fromhex("000000000000f03f")
    names = b"host".ljust(64, b"\0") + b"stc".ljust(64, b"\0")
    body = b"STCH" + little(4, 1, 42) + names + little(8, 5) + one + little(8, 6, 1, 2, 3, 4)
    body = (body.ljust(212, b"\0") + little(8, 7, 0, 8)).ljust(500, b"\0") + one
    counters = Counters(1, 2, 3, 4, cycles=7, mme_cycles=8)
    record = SlotRecord(Process(42, "host", "stc"), 5, LoadAverage(1.0, 6, 1.0), counters)
    assert record.pack() == body + little(4, zlib.crc32(body))


@pytest.mark.parametrize("period_ns", [SECOND_NS // 1000, SECOND_NS // 50])
def test_load_settles_at_the_share_of_time_spent_busy(period_ns):
    load = LoadAverage()
    for now_ns in range(0, 8 * SECOND_NS, period_ns):
        load = load.after_launch(Counters(busy_ns=period_ns // 4), now_ns)
    assert load.share == pytest.approx(0.25, abs=0.01)


def test_utilisation_fades_after_the_work_ends(tmp_path, environ):
    before_ns = time.time_ns()
    held_clusters(environ)[0].record(Counters(**ONE_RUN | {"busy_ns": 10 * SECOND_NS}))
    ended_ns = usage(tmp_path).holders[0].load.time_ns
    assert ended_ns >= before_ns
    assert read_usage(first_cluster(tmp_path), ended_ns).utilisation > 0.99
    assert read_usage(first_cluster(tmp_path), ended_ns + 6 * SECOND_NS).utilisation < 0.01
