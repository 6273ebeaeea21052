"""How launches share the host's threads, and how Ctrl-C reaches one."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import npu
from npu.emulator.jit.dispatcher import DISMISSED, HELPER, LEADER, Role
from npu.emulator.jit.executor import TableExecutor
from npu.isa.status import Status
from npu.runtime.device import threads
from npu.runtime.device.threads import run_on_threads
from npu.runtime.execution import launch
from tests.support.daemons import wait_until
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle


@contextmanager
def launched(count, is_long=True):
    """A launch that lasts for the block. The list has the threads that are in it."""
    present, ended = [], threading.Event()

    def work(role):
        present.append(role)
        wait_until(lambda: ended.is_set() or role.value == DISMISSED)
        present.remove(role)

    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(run_on_threads, count, is_long, work)
        wait_until(lambda: LEADER in present)
        try:
            yield present
        finally:
            ended.set()
    result.result()


def have_threads(*expected):
    wait_until(lambda: all(len(present) == count for present, count in expected))


def layers(rows):
    m = ModelBuilder()
    x = m.input("x", [rows, 256])
    for _ in range(6):
        x = m.Tanh(m.MatMul(x, normal(256, 256, scale=0.1)))
    return m.build(x)


def test_the_caller_leads_and_helpers_join_it():
    meeting, roles = threading.Barrier(3), {}

    def work(role):
        roles[threading.current_thread()] = role
        meeting.wait(60)

    run_on_threads(3, False, work)
    assert roles.pop(threading.current_thread()) is LEADER
    assert [role.value for role in roles.values()] == [HELPER, HELPER]


def test_a_long_launch_shares_the_cores_and_gets_them_back(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    with launched(8) as long:
        have_threads((long, 8))
        with launched(8, is_long=False) as short:
            have_threads((long, 4), (short, 4))
            with launched(2) as narrow:
                have_threads((long, 3), (short, 3), (narrow, 2))
            have_threads((long, 5), (short, 3))
        have_threads((long, 8))


def test_no_helper_takes_the_core_of_a_caller_between_its_launches(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 4)
    with threads.keeping_a_core(), launched(4) as long:
        have_threads((long, 4))
        with threads.keeping_a_core():
            have_threads((long, 3))
        have_threads((long, 4))


@pytest.mark.parametrize("rows", [700, "rows"], ids=["scheduled", "looped"])
def test_helpers_may_leave_and_join_at_any_point(monkeypatch, rows):
    session, feeds = npu.InferenceSession(layers(rows), threads=1), {"x": normal(700, 256)}
    (expected,) = session.run(None, feeds)
    visits = []

    def come_and_go(_count, _is_long, work):
        work(Role(DISMISSED))  # It would wait for the leader for ever, if it did not leave.
        with ThreadPoolExecutor(3) as pool:
            leader = pool.submit(work, LEADER)
            while not leader.done():
                helper = pool.submit(work, role := Role(HELPER))
                wait_until(lambda helper=helper: helper.running() or helper.done())
                role.value = DISMISSED
                visits.append(helper.result(60))

    monkeypatch.setattr(launch, "run_on_threads", come_and_go)
    wait_until(
        lambda: (
            np.testing.assert_array_equal(session.run(None, feeds)[0], expected) or len(visits) > 10
        )
    )


@pytest.mark.parametrize("receiver", [threading.main_thread, threading.current_thread])
def test_ctrl_c_stops_a_long_launch_before_run_raises(monkeypatch, receiver):
    model, feeds = layers("rows"), {"x": normal(3000, 256)}
    session, run, outcomes = npu.InferenceSession(model), TableExecutor.run, []

    def interrupted(executor, memory, word, *rest):
        signal.pthread_kill(receiver().ident, signal.SIGINT)
        wait_until(lambda: word.status is Status.CANCELLED)
        outcomes.append(run(executor, memory, word, *rest))

    with monkeypatch.context() as patch:
        patch.setattr(TableExecutor, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            session.run(None, feeds)
    assert [each.status for each in outcomes] == [Status.CANCELLED]
    assert_close(session.run(None, feeds), oracle(model, feeds))
