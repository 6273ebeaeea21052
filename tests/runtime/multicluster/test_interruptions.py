"""Split runs that meet a fault, Ctrl-C, or each other."""

import gc
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.cancellation import Cancellation
from npu.emulator.jit.executor import TableExecutor
from npu.errors import RunCancelledError
from npu.hardware.faults.injection import inject, reset_card
from npu.hardware.faults.records import Kind
from npu.hardware.ids import ClusterId
from npu.hardware.spec import MIB, STCP920
from npu.isa.status import Status
from npu.runtime.multicluster import model as split_model
from tests.support.daemons import wait_until
from tests.support.onnx_models import assert_close, oracle
from tests.support.small_ddr import have_run, kill, reserved_bytes, rows, stall, tower, usages

pytestmark = pytest.mark.slow

BY_LAYERS_AND_BY_BATCH = pytest.mark.parametrize("layers", [8, 2], ids=["layers", "batch"])


def runs_again_and_leaves_nothing(node, sessions, layers):
    """The list has the only reference to the session."""
    assert_close(sessions.pop().run(None, rows(4)), oracle(tower(layers), rows(4)))
    gc.collect()
    assert reserved_bytes(node) == [0] * 4


@BY_LAYERS_AND_BY_BATCH
@pytest.mark.parametrize("index", [0, 2, 3])
def test_a_cluster_that_dies_under_a_run_gives_an_error(node, layers, index):
    sessions = [npu.InferenceSession(tower(layers), threads=4, clusters=4)]
    stall(node, index)
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(sessions[0].run, None, rows(4))
        try:
            wait_until(lambda: usages(node)[index].reserved_bytes > 2 * 384 * 384 * 4)
        finally:
            kill(node, index)
        with pytest.raises(npu.CardFaultError, match=f"cluster {index} of card 0 is dead"):
            run.result(60)
    del run
    reset_card(node, 0)
    runs_again_and_leaves_nothing(node, sessions, layers)


def test_a_hang_in_a_later_part_is_noticed(node):
    session = npu.InferenceSession(tower(), clusters=4)
    session.run(None, rows(1))
    inject(node, Kind.HANG, ClusterId(0, 2), time.time_ns() - 700_000_000)
    with pytest.raises(npu.CardFaultError, match="cluster 2 of card 0 is dead"):
        session.run(None, rows(1))


def test_a_tensor_is_lost_with_the_cluster_that_holds_it(node, monkeypatch):
    execute = split_model.execute

    def kill_the_first_under_the_third(executable, memory, bound, cluster, *rest):
        if int(cluster.id) == 2:
            kill(node, 0)  # The last part still wants the skip from it.
        return execute(executable, memory, bound, cluster, *rest)

    monkeypatch.setattr(split_model, "execute", kill_the_first_under_the_third)
    with pytest.raises(npu.CardFaultError, match="cluster 0 of card 0 is dead"):
        npu.InferenceSession(tower(), clusters=4).run(None, rows(1))
    assert have_run(node) == [True, True, True, False]


def test_a_second_copy_of_a_part_stands_in_for_a_dead_one(node):
    session = npu.InferenceSession(tower(4), clusters=2)
    kill(node, 1)
    assert_close(session.run(None, rows(2)), oracle(tower(4), rows(2)))
    assert have_run(node) == [True, False, False, True]


@pytest.mark.parametrize("error", [KeyboardInterrupt, RunCancelledError])
@pytest.mark.parametrize(("layers", "threads"), [(8, 1), (2, 1), (2, 4)])
def test_ctrl_c_or_a_cancellation_stops_every_share_and_frees_its_cluster(
    node, monkeypatch, layers, threads, error
):
    sessions = [npu.InferenceSession(tower(layers), threads=threads, clusters=4)]
    run, all_running = TableExecutor.run, threading.Barrier(threads, timeout=60)
    token = Cancellation()

    def endless(executor, memory, word, *rest):
        if all_running.wait() == 0:
            if error is KeyboardInterrupt:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            else:
                token.cancel()
        wait_until(lambda: word.status is Status.CANCELLED)
        return run(executor, memory, word, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(TableExecutor, "run", endless)
        with pytest.raises(error), token.scope():
            sessions[0].run(None, rows(4))
    assert have_run(node) == [False] * 4
    runs_again_and_leaves_nothing(node, sessions, layers)


def test_runs_of_every_kind_share_the_clusters_without_deadlock(use_card):
    use_card(replace(STCP920, ddr_bytes=8 * MIB))
    kinds = [(tower(12), 4), (tower(1), 4), (tower(1), 3), (tower(1), 1), (tower(12), 3)]
    sessions = [npu.InferenceSession(model, threads=4, clusters=n) for model, n in kinds]
    cases = [(each, rows(5, seed)) for seed in range(4) for each in sessions]
    expected = [session.run(None, feeds) for session, feeds in cases]
    with ThreadPoolExecutor(12) as pool:
        outputs = list(pool.map(lambda case: case[0].run(None, case[1]), cases * 10, timeout=60))
    np.testing.assert_array_equal(outputs, expected * 10)
