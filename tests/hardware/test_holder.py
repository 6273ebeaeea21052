import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from npu.errors import DeviceError, DeviceMemoryError
from npu.hardware.access.holder import held_clusters
from npu.hardware.spec import MIB
from npu.hardware.state import slots
from npu.hardware.state.slots import Counters
from tests.support.cards import ONE_RUN, first_cluster, make_cards, other_process, run_python, usage

RESERVE_60_MIB = "held_clusters(os.environ)[0].reserve(60 * MIB, 'weights')"


@pytest.fixture
def cluster(environ):
    return held_clusters(environ)[0]


def test_a_process_holds_a_cluster_once_by_whatever_path(tmp_path, environ, cluster):
    (tmp_path / "alias").symlink_to(".")
    assert held_clusters({"STC_STATE_DIR": str(tmp_path / "alias")})[0] is cluster
    assert len(usage(tmp_path).holders) == 1


def test_memory_can_be_used_to_the_last_byte(cluster):
    cluster.reserve(100 * MIB, "weights")
    with pytest.raises(DeviceMemoryError):
        cluster.reserve(1, "a scalar")


def test_running_out_of_memory_says_what_how_much_and_what_to_do(cluster):
    cluster.reserve(60 * MIB, "weights")
    with pytest.raises(DeviceMemoryError) as error:
        cluster.reserve(50 * MIB, "activations")
    assert str(error.value).startswith(
        "cluster 0 of card 0 is out of DDR: 50 MiB needed for activations, "
        "40 MiB of 100 MiB free; unload a model"
    )
    with pytest.raises(DeviceMemoryError, match="use a smaller model"):
        cluster.reserve(101 * MIB, "weights")


def test_releasing_twice_frees_once(tmp_path, cluster):
    cluster.reserve(10 * MIB, "weights")
    reservation = cluster.reserve(10 * MIB, "activations")
    reservation.release()
    reservation.release()
    assert usage(tmp_path).reserved_bytes == 10 * MIB


def test_processes_share_a_clusters_memory_and_sigkill_frees_it_at_once(environ, cluster):
    with other_process(environ, RESERVE_60_MIB) as process:
        with pytest.raises(DeviceMemoryError, match="40 MiB of 100 MiB free"):
            cluster.reserve(60 * MIB, "weights")
        held_clusters(environ)[1].reserve(100 * MIB, "weights on another cluster")
        process.kill()
        process.wait()
        cluster.reserve(100 * MIB, "weights")


def test_racing_processes_never_book_a_byte_twice(tmp_path, environ):
    script = """
        from contextlib import suppress
        from npu.errors import DeviceMemoryError
        cluster = held_clusters(os.environ)[0]
        print("done"); input()
        with suppress(DeviceMemoryError):
            while True:
                cluster.reserve(MIB // 10, "a tensor")
    """
    with ExitStack() as stack:
        processes = [stack.enter_context(other_process(environ, script)) for _ in range(3)]
        for process in processes:
            print(file=process.stdin, flush=True)
        assert [process.stdout.readline() for process in processes] == ["done\n"] * 3
        assert usage(tmp_path).reserved_bytes == 1000 * (MIB // 10)


def test_threads_lose_no_count_and_no_release(tmp_path, cluster):
    def work(_):
        reservation = cluster.reserve(MIB, "activations")
        cluster.record(Counters(**ONE_RUN))
        reservation.release()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(400)))
    assert usage(tmp_path).counters == Counters(**{k: 400 * n for k, n in ONE_RUN.items()})
    assert usage(tmp_path).reserved_bytes == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda cluster: cluster.record(Counters(**ONE_RUN)),
        lambda cluster: cluster.reserve(0, "nothing"),
    ],
    ids=["record", "reserve"],
)
def test_a_finalizer_may_release_in_the_middle_of_a_call(tmp_path, cluster, monkeypatch, call):
    reservations = [cluster.reserve(MIB, "garbage") for _ in range(2)]
    write = slots.OwnSlot.write

    def write_during_collection(slot, record):
        if reservations:
            reservations.pop().release()
        write(slot, record)

    monkeypatch.setattr(slots.OwnSlot, "write", write_during_collection)
    call(cluster)
    assert usage(tmp_path).reserved_bytes == 0


def test_a_forked_child_holds_for_itself(tmp_path, environ):
    script = """
        parents = held_clusters(os.environ)[0]
        reservation = parents.reserve(60 * MIB, "weights")
        if os.fork():
            sys.exit(sys.stdin.read())
        assert held_clusters(os.environ)[0] is not parents
        reservation.release()
        parents.reserve(5 * MIB, "activations")
        parents.record(Counters(**ONE_RUN))
    """
    with other_process(environ, script) as parent:
        assert [holder.reserved_bytes for holder in usage(tmp_path).holders] == [60 * MIB, 5 * MIB]
        parent.kill()
        parent.wait()
        (child,) = usage(tmp_path).holders
        assert (child.reserved_bytes, child.counters.macs) == (5 * MIB, ONE_RUN["macs"])


def test_any_user_can_take_over_any_others_slot_whatever_the_umask(public_tmp):
    previous_umask = os.umask(0o077)
    try:
        environ = make_cards(public_tmp)
        for uid in (12345, 23456):
            run_once = "held_clusters(os.environ)[0].record(Counters(**ONE_RUN))"
            run_python(environ, f"os.setuid({uid}); {run_once}")
    finally:
        os.umask(previous_umask)
    (slot,) = slots.read_slots(first_cluster(public_tmp).holders_folder)
    assert slot.record.counters.macs == 2 * ONE_RUN["macs"]


def test_a_stopped_holder_cannot_hang_the_others(tmp_path, cluster, monkeypatch):
    monkeypatch.setattr(slots, "LOCK_TIMEOUT_S", 0.01)
    with slots.exclusive(first_cluster(tmp_path).holders_folder):
        with pytest.raises(DeviceError, match="another process has kept"):
            cluster.reserve(1, "a scalar")
        cluster.record(Counters(**ONE_RUN))
        assert usage(tmp_path).counters.macs == ONE_RUN["macs"]


def test_a_cluster_with_every_slot_held_says_so(tmp_path, environ):
    with ExitStack() as stack:
        for _ in range(slots.MAX_SLOTS):
            stack.callback(slots.claim_slot(first_cluster(tmp_path).holders_folder).close)
        with pytest.raises(DeviceError, match="all 256 slots are held"):
            held_clusters(environ | {"STC_SET_DEVICES": "0"})
