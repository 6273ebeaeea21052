"""What a model's runs hold of DDR and of the host's budget, and when they give it back."""

import gc
import os
import threading
import time
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

import npu
from npu.cancellation import Cancellation
from npu.compiler.multicluster.plan import plan_split
from npu.emulator.jit.executor import TableExecutor
from npu.errors import DeviceFullError, HostMemoryError, HostMemoryFullError, RunCancelledError
from npu.hardware.access.holder import held_clusters
from npu.hardware.spec import MIB, STCP920
from npu.memory_budget import MemoryBudget
from npu.runtime.device import arenas
from npu.runtime.execution import model as execution
from npu.runtime.execution.load_target import LoadTarget
from npu.runtime.load import load_model, place_model
from npu.runtime.loading.models import open_model
from npu.runtime.programs.cache import make_program
from tests.support.daemons import wait_until
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle
from tests.support.small_ddr import SMALL_DDR, WIDTH, have_run, reserved_bytes, rows, tower
from tests.support.tied_axes import scorer, scorer_feeds


@pytest.fixture
def node(use_card):
    return use_card(replace(STCP920, ddr_bytes=16 * MIB))


def load_within(budget, model, count=1):
    held = held_clusters(os.environ)

    def planner(compiled, count):
        plan = plan_split(compiled, count, held[0].spec)
        return plan, partial(make_program, plan.applied_to(compiled), "jit")

    return place_model(open_model(model), planner, count, LoadTarget(held, 2, budget=budget))


def squared():
    """It has one temporary, which is as large as `x` and as its output. Its rows mix."""
    m = ModelBuilder()
    x = m.input("x", ["n", 256])
    product = m.MatMul(x, normal(256, 256, scale=0.1))
    return m.build(m.Mul(product, m.ReduceMax(product, axes=[0]), name="y"))


def mib_of_rows(mib):
    return {"x": normal(int(1024 * mib), 256)}


@pytest.fixture
def end_period(monkeypatch):
    """Calling it ends the reaper's period, and waits until the reaper has acted."""
    sleepers, earlier = SimpleQueue(), threading.enumerate()

    def sleep(period_s):
        if threading.current_thread() in earlier:  # The reaper of another test's model.
            time.sleep(period_s)
            return
        sleepers.put((threading.current_thread(), woken := threading.Event()))
        woken.wait(60)

    def end():
        thread, woken = sleepers.get(timeout=60)
        woken.set()
        wait_until(lambda: not (sleepers.empty() and thread.is_alive()))

    monkeypatch.setattr(arenas, "KEPT_BYTES", MIB)
    monkeypatch.setattr(arenas, "time", SimpleNamespace(sleep=sleep))
    return end


@pytest.mark.parametrize("small_runs_go_on", [False, True])
def test_an_outsized_arena_stays_only_while_runs_need_it(node, end_period, small_runs_go_on):
    model = load_within(budget := MemoryBudget(100 * MIB), squared())
    weights_bytes, small = budget.used_bytes, mib_of_rows(0.01)
    model.run(mib_of_rows(3))
    held = reserved_bytes(node), budget.used_bytes
    assert held[0][0] > 9 * MIB
    assert held[1] == pytest.approx(weights_bytes + 3 * MIB, rel=0.05)
    for _ in range(3):
        model.run(mib_of_rows(2))
        end_period()
        assert (reserved_bytes(node), budget.used_bytes) == held
    if small_runs_go_on:
        model.run(small)
    end_period()
    assert (reserved_bytes(node), budget.used_bytes) == ([weights_bytes] * 4, weights_bytes)
    assert_close(list(model.run(small).values()), oracle(squared(), small))


@pytest.mark.parametrize("by", ["a run", "weights", "a tensor"])
def test_an_idle_arena_gives_way_to_whatever_needs_its_ddr(node, monkeypatch, by):
    monkeypatch.setenv("STC_SET_DEVICES", "0")
    first, feeds = load_model(squared()), mib_of_rows(4)
    expected = first.run(feeds)
    if by == "a run":
        load_model(squared()).run(feeds)
    elif by == "weights":
        load_model(tower(10))
    else:
        npu.host.zeros(2 * MIB)
    gc.collect()
    assert reserved_bytes(node)[0] < MIB
    np.testing.assert_equal(first.run(feeds), expected)


def test_a_run_goes_to_a_cluster_with_room_unless_one_is_named(node):
    model, feeds, clusters = load_model(squared()), mib_of_rows(3), held_clusters(os.environ)
    other = load_model(squared())
    other.run(mib_of_rows(0.1))
    for cluster in clusters[:2]:
        cluster.reserve(10 * MIB, "a tensor")
    before = reserved_bytes(node)
    assert_close(list(model.run(feeds).values()), oracle(squared(), feeds))
    assert have_run(node) == [True, False, True, False]
    assert reserved_bytes(node)[:2] == before[:2]  # No arena was taken in vain.
    with pytest.raises(DeviceFullError, match="cluster 1 of card 0 is out of DDR"):
        model.run(feeds, cluster=clusters[1])
    for cluster in clusters[2:]:
        arenas.reserve_ddr(cluster, 10 * MIB, "a tensor")
    with pytest.raises(DeviceFullError):
        model.run(feeds)


@pytest.mark.parametrize(("layers", "count"), [(2, 1), (2, 4), (8, 4)])
def test_weights_are_charged_once_until_the_model_is_closed(use_card, layers, count):
    use_card(SMALL_DDR)
    model = load_within(budget := MemoryBudget(100 * MIB), tower(layers), count)
    assert budget.used_bytes == layers * WIDTH * WIDTH * 4
    model.close()
    assert (budget.used_bytes, budget.reclaimers) == (0, [])


def test_a_general_graph_is_charged_for_the_weights_that_it_does_not_share(tmp_path):
    npu.compile(scorer()).save(tmp_path / "scorer.stcm")
    model = load_within(budget := MemoryBudget(100 * MIB), tmp_path / "scorer.stcm")
    weights_bytes = budget.used_bytes
    model.run(scorer_feeds(keys=(1, 5)))
    assert budget.used_bytes == weights_bytes > 0


def test_a_model_past_the_budget_is_not_loaded(node):
    with pytest.raises(HostMemoryError, match=r"the model needs 4\.5 MiB"):
        load_within(MemoryBudget(4 * MIB), tower(8))
    assert reserved_bytes(node) == [0] * 4


def collecting(on_host, trips=2048):
    """It stacks `x` [256] once for each trip: 2 MiB by default."""
    m = ModelBuilder()
    body = m.subgraph(
        lambda g, trip, going, y: [g.Less(trip, 10**6) if on_host else going, g.Neg(y), y],
        ([], np.int64),
        ([], np.bool_),
        ([256],),
    )
    return m.build(m.Loop(trips, np.array(True), m.input("x", [256]), body=body, outputs=2)[1])


LARGE_OUTPUTS = pytest.mark.parametrize(
    ("model", "feeds", "count"),
    [
        pytest.param(squared(), mib_of_rows(2), 1, id="one launch"),
        pytest.param(tower(2), rows(1400), 1, id="micro-batches"),
        pytest.param(tower(2), rows(1400), 3, id="shards"),
        pytest.param(collecting(on_host=True), {"x": normal(256)}, 1, id="host loop"),
        pytest.param(collecting(on_host=False), {"x": normal(256)}, 1, id="hardware loop"),
    ],
)


@pytest.fixture
def without_collector(monkeypatch):
    """Memory must come back at once, and not when the garbage collector next runs."""
    monkeypatch.setattr(execution, "_MICRO_BATCH_BYTES", MIB // 2)
    gc.disable()
    yield
    gc.enable()


def used_without_arenas(budget):
    for reclaim in tuple(budget.reclaimers):
        reclaim()
    return budget.used_bytes


@LARGE_OUTPUTS
def test_an_output_is_charged_until_its_last_view_goes(without_collector, model, feeds, count):
    loaded = load_within(budget := MemoryBudget(100 * MIB), model, count)
    weights_bytes = budget.used_bytes
    (output,) = loaded.run(feeds).values()
    assert_close([output], oracle(model, feeds))
    size_bytes, view = output.nbytes, memoryview(output[3:].reshape(-1)[:10])
    del output
    assert used_without_arenas(budget) == weights_bytes + size_bytes
    del view
    assert budget.used_bytes == weights_bytes


@LARGE_OUTPUTS
def test_a_cancelled_run_keeps_no_output(without_collector, monkeypatch, model, feeds, count):
    loaded = load_within(budget := MemoryBudget(100 * MIB), model, count)
    weights_bytes, token, run = budget.used_bytes, Cancellation(), TableExecutor.run

    def cancel_once_charged(*arguments):
        if used_without_arenas(budget) > weights_bytes + MIB:
            token.cancel()
        return run(*arguments)

    monkeypatch.setattr(TableExecutor, "run", cancel_once_charged)
    with pytest.raises(RunCancelledError), token.scope():
        loaded.run(feeds)
    assert used_without_arenas(budget) == weights_bytes


@LARGE_OUTPUTS
def test_a_run_is_told_to_retry_only_if_it_could_fit(model, feeds, count):
    outcomes = []
    for limit_mib in np.arange(2, 9, 0.5):
        loaded = load_within(budget := MemoryBudget(limit_mib * MIB), model, count)
        try:
            loaded.run(feeds)
            outcomes.append(None)
            break
        except HostMemoryError as error:
            outcomes.append(type(error))
    assert set(outcomes[:-1]) == {HostMemoryError}
    assert outcomes[-1] is None
    used_without_arenas(budget)
    with budget.reserve(int(budget.most_bytes), "another"), pytest.raises(HostMemoryFullError):
        loaded.run(feeds)
    assert_close(list(loaded.run(feeds).values()), oracle(model, feeds))


def test_idle_arenas_give_way_when_the_budget_needs_room():
    budget = MemoryBudget(8 * MIB)
    models = [load_within(budget, squared()) for _ in range(4)]
    for model in models * 2:
        model.run(mib_of_rows(3))
    with budget.reserve(6 * MIB, "an upload"):
        assert budget.reclaimers == []
