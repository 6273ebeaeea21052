"""An input that only scatters change is updated in place, if the caller gives it up."""

import os

import numpy as np
import pytest

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph
from npu.compiler.ir.primitives import Gather, Input, Scatter
from npu.errors import ModelError
from npu.hardware.access.holder import held_clusters
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.memory import allocate
from npu.runtime.device.tensor import DeviceTensor
from npu.runtime.load import load_model

FEEDS = {"at": np.array([1, 3], np.int32), "new": np.array([[10, 20], [30, 40]], np.float32)}
BEFORE = np.arange(8, dtype=np.float32).reshape(4, 2)
AFTER = np.array([[0, 1], [10, 20], [4, 5], [30, 40]], np.float32)


def loaded(read, executor="jit"):
    """`read` gives the other output, from the builder, both versions of the table, and indices."""
    b, rows, count = Builder("test"), dims.symbol("rows"), dims.symbol("count")
    table, at, new = inputs = (
        b.emit(Input("table", DType.FP32, (rows, 2))),
        b.emit(Input("at", DType.INT32, (count,))),
        b.emit(Input("new", DType.FP32, (count, 2))),
    )
    updated = b.emit(Scatter(), table, at, new)
    graph = Graph(inputs, {"table": updated, "read": read(b, table, updated, at)})
    return load_model(CompiledModel(graph, allocate(0), "fp32"), executor=executor)


def on_card(array):
    return DeviceTensor(held_clusters(os.environ)[0], DType.FP32, array.shape, array)


def change(b, old, new, at):
    return b.sub(b.emit(Gather(), new, at), b.emit(Gather(), old, at))


@pytest.mark.parametrize("executor", ["jit", "reference"])
def test_a_lookup_of_the_old_rows_comes_before_they_are_overwritten(executor):
    state = on_card(BEFORE.copy())
    outputs = loaded(change, executor).run_in_place(FEEDS, "table", state)
    np.testing.assert_array_equal(outputs["read"], (AFTER - BEFORE)[FEEDS["at"]])
    np.testing.assert_array_equal(state.data, AFTER)


def test_an_ordinary_run_leaves_its_input_as_it_was():
    given = BEFORE.copy()
    outputs = loaded(change).run({**FEEDS, "table": given})
    np.testing.assert_array_equal(outputs["table"], AFTER)
    np.testing.assert_array_equal(given, BEFORE)


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda b, old, new, at: b.sub(new, old), AFTER - BEFORE),
        (lambda b, old, new, at: b.transpose(old, (1, 0)), BEFORE.T),
        (
            lambda b, old, new, at: b.emit(
                Gather(),
                old,
                b.cast(
                    b.div(b.reshape(b.emit(Gather(), new, at), [2 * at.shape[0]]), 11), DType.INT32
                ),
            ),
            BEFORE,
        ),
    ],
    ids=["both at once", "the old as an output", "the old after the new"],
)
def test_a_table_whose_old_rows_are_needed_later_is_copied(read, expected):
    model = loaded(read)
    np.testing.assert_array_equal(model.run({**FEEDS, "table": BEFORE})["read"], expected)
    with pytest.raises(ModelError, match='cannot update "table" in place'):
        model.run_in_place(FEEDS, "table", on_card(BEFORE.copy()))


def test_state_of_over_half_the_ddr_is_charged_once():
    cluster, model = held_clusters(os.environ)[0], loaded(change)
    state = on_card(allocate(cluster.free_bytes() // 80 * 48).view(np.float32).reshape(-1, 2))
    free_bytes = cluster.free_bytes()
    model.run_in_place(FEEDS, "table", state)
    assert free_bytes - cluster.free_bytes() < 1 << 20
    np.testing.assert_array_equal(state.data[FEEDS["at"]], FEEDS["new"])
