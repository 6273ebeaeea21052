"""A cancelled run stops wherever it is or waits, and leaves its model as it was."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import npu
from npu.cancellation import Cancellation
from npu.compiler.multicluster.plan import UNSPLIT
from npu.emulator.jit.executor import TableExecutor
from npu.errors import InputError, RunCancelledError, WorkerError
from npu.hardware.access.holder import held_clusters
from npu.hardware.spec import STCP920
from npu.runtime.device.clusters import leases
from npu.runtime.execution import model as execution
from npu.runtime.execution.load_target import LoadTarget
from npu.runtime.load import load_model, place_model
from npu.runtime.loading.models import open_model
from npu.runtime.programs.cache import make_program
from tests.support.daemons import wait_until
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle
from tests.support.small_ddr import have_run, rows, stall, tower
from tests.support.tied_axes import merged_decoder, scorer, scorer_feeds


class WatchedToken(Cancellation):
    """Counts how often it is looked at, which shows that its thread is waiting."""

    checks = 0

    def check(self):
        self.checks += 1
        super().check()


def cancel_once_it_waits(work):
    token = WatchedToken()
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(token.scope()(work))
        wait_until(lambda: token.checks > 4)
        token.cancel()
        with pytest.raises(RunCancelledError):
            result.result(60)


@contextmanager
def meanwhile(work):
    """Runs `work(pause)` on a thread, which stays in `pause` for the block."""
    paused, resumed = threading.Event(), threading.Event()

    def pause(*_):
        paused.set()
        assert resumed.wait(60)

    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(work, pause)
        assert paused.wait(60)
        try:
            yield result
        finally:
            resumed.set()


def load_with(model, before_compiling):
    def planner(compiled, _count):
        def make(variant):
            before_compiling()
            return make_program(compiled, "jit", variant)

        return UNSPLIT, make

    return place_model(open_model(model), planner, 1, LoadTarget(held_clusters(os.environ)))


def loop(trips, on_host):
    m = ModelBuilder()
    body = m.subgraph(
        lambda g, trip, going, y: [g.Less(trip, 10**6) if on_host else going, g.Neg(y)],
        ([], np.int64),
        ([], np.bool_),
        ([1],),
    )
    return m.build(m.Loop(trips, np.array(True), m.input("x", [1]), body=body))


@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        pytest.param(tower(2), rows(6), id="micro-batches"),
        pytest.param(loop(5, on_host=True), {"x": normal(1)}, id="host loop"),
        pytest.param(loop(5000, on_host=False), {"x": normal(1)}, id="hardware loop"),
    ],
)
def test_no_launch_follows_the_one_that_is_cancelled(monkeypatch, model, feeds):
    monkeypatch.setattr(execution, "_MICRO_BATCH_BYTES", 1)
    session, token, run, outcomes = (
        npu.InferenceSession(model),
        Cancellation(),
        TableExecutor.run,
        [],
    )

    def cancel_the_second(*arguments):
        if len(outcomes) == 1:
            token.cancel()
        outcomes.append(run(*arguments))
        return outcomes[-1]

    monkeypatch.setattr(TableExecutor, "run", cancel_the_second)
    with pytest.raises(RunCancelledError), token.scope():
        session.run(None, feeds)
    assert [each.status.name for each in outcomes] == ["OK", "CANCELLED"]
    assert_close(session.run(None, feeds), oracle(model, feeds))


def test_a_wait_for_a_lease_is_cancelled():
    model, (cluster, other, *_) = load_model(tower(1)), held_clusters(os.environ)
    with meanwhile(partial(leases.run, [cluster])):
        assert (leases.is_free(cluster), leases.is_free(other)) == (False, True)
        cancel_once_it_waits(lambda: model.run(rows(1), None, cluster))
    assert leases.is_free(cluster)


def test_a_wait_on_a_hung_cluster_is_cancelled(use_card):
    stall(use_card(STCP920), 0)
    model = load_model(tower(1))
    cancel_once_it_waits(lambda: model.run(rows(1)))


@pytest.mark.parametrize("error", [RunCancelledError, WorkerError])
@pytest.mark.parametrize("keys", [(1, 3), (1, 5)], ids=["usual", "general"])
def test_a_compilation_that_ends_early_is_left_to_the_next_waiter(error, keys):
    hooks, feeds = [], scorer_feeds(keys=keys)
    model = load_with(scorer(), lambda: hooks and hooks.pop()())

    def fail_to_compile(pause):
        def fail():
            pause()
            raise error("as it was")

        hooks.append(fail)
        model.run(feeds)

    with ThreadPoolExecutor(1) as thread, meanwhile(fail_to_compile) as first:
        cancel_once_it_waits(lambda: model.run(feeds))
        token = WatchedToken()
        patient = thread.submit(token.scope()(model.run), feeds)
        wait_until(lambda: token.checks > 4)
    assert (type(first.exception()), str(first.exception())) == (error, "as it was")
    assert_close(list(patient.result(60).values()), oracle(scorer(), feeds))


@pytest.mark.parametrize("error", [RunCancelledError, WorkerError])
def test_warming_up_hides_neither_a_cancellation_nor_a_failed_worker(error):
    """Each compilation fails once, in both of the model's graphs."""
    calls, failures = [], 0

    def fail_every_other():
        calls.append(None)
        if len(calls) % 2:
            raise error("as it was")

    model = load_with(merged_decoder(), fail_every_other)
    for _ in range(50):
        try:
            model.warm()
            break
        except error:
            failures += 1
    assert 2 * failures == len(calls) > 4


@pytest.mark.parametrize("keys", [(1, 3), (1, 5)], ids=["usual", "general"])
def test_a_run_takes_the_cluster_that_is_named(use_card, keys):
    node = use_card(STCP920)
    model = load_model(scorer())
    model.run(scorer_feeds(keys=keys), cluster=held_clusters(os.environ)[2], retry_in_fp32=False)
    assert (model.clusters_per_run, have_run(node)) == (1, [False, False, True, False])


def test_a_split_run_cannot_be_confined_to_one_cluster():
    model = load_model(tower(1), clusters=3)
    assert model.clusters_per_run == 3
    with pytest.raises(InputError, match="takes 3 NPC clusters"):
        model.run(rows(3), cluster=held_clusters(os.environ)[0])
