"""Small files that ask for vast work. Each is tried in a child with a cap on memory and time."""

import re
from itertools import pairwise

import numpy as np
import pytest
from onnx import helper, numpy_helper

import npu
from npu.compiler.ir import flow_builder, folding
from tests.fuzz.child import child_process
from tests.support.onnx_models import ModelBuilder, normal

X, TRUE = {"x": np.ones(1, np.float32)}, np.array(True)
TRIP, GOING = ([], np.int64), ([], np.bool_)


def graph_of(write):
    m = ModelBuilder(opset=20)
    return m.build(write(m, m.input("x", [1])))


def calls(levels, width, last=None):
    """Each function calls the next `width` times."""
    model = graph_of(lambda m, x: m.F0(x, domain="local"))
    for level in range(levels + 1):
        names = [f"v{number}" for number in range(width)] + ["y"]
        nodes = [
            helper.make_node(f"F{level + 1}", [a], [b], domain="local") for a, b in pairwise(names)
        ]
        if level == levels:
            nodes = last or [helper.make_node("Neg", ["v0"], ["y"])]
        model.functions.append(helper.make_function("local", f"F{level}", ["v0"], ["y"], nodes, []))
    return model


def weights_in_a_function():
    value = numpy_helper.from_array(np.zeros(1 << 20, np.float32))
    return calls(10, 2, [helper.make_node("Constant", [], ["y"], value=value)])


def growing_loops(m, x, levels=20):
    def body(g, trip, going, state):
        inner = growing_loops(g, "x", levels - 1) if levels else state
        return [going, g.Concat(state, inner, axis=0)]

    return m.Loop(2, TRUE, x, body=m.subgraph(body, TRIP, GOING, ([None],)))


def doubled_constant(m, x):
    constant = np.ones(1000, np.float32)
    for _ in range(30):
        constant = m.Concat(constant, m.Neg(constant), axis=0)
    return m.Add(x, constant)


def many_ranges(m, x):
    return m.Sum(*(m.ReduceMax(m.Range(0, 2**25 + number, 1)) for number in range(100)))


def range_beside_a_free_length():
    m = ModelBuilder(opset=20)
    positions = m.Cast(m.Range(0, 2**40, 1), to=1)
    return m.build(m.Add(m.input("x", ["n"]), m.ReduceMax(positions)))


def counted_loop(m, x):
    body = m.subgraph(lambda g, trip, going, y: [going, g.Neg(y)], TRIP, GOING, ([1],))
    return m.Loop(2**40, TRUE, x, body=body)


def long_scan(m, x):
    body = m.subgraph(lambda g, total, item: [g.Or(total, item)], GOING, GOING)
    return m.Scan(TRUE, m.Expand(m.IsNaN(x), [2**24 + 1]), body=body, num_scan_inputs=1)


def deep_product(m, x):
    return m.MatMul(m.Expand(x, [2**14, 2**26]), m.Expand(x, [2**26, 2**14]))


def long_sort(m, x):
    return m.TopK(m.Expand(x, [2**36]), [1], outputs=2)[0]


REFUSED = {
    "nodes": (lambda: calls(30, 2), "over 250000 nodes with its functions expanded"),
    "nesting": (lambda: calls(2000, 1), "over 32 levels of functions and subgraphs"),
    "recursion": (
        lambda: calls(2, 2, [helper.make_node("F0", ["v0"], ["y"], domain="local")]),
        'the function "F0" calls itself',
    ),
    "copies of weights": (weights_in_a_function, "functions expand to over 512 MiB"),
    "loops in loops": (lambda: graph_of(growing_loops), "still change after 1024 imports"),
    "rank": (lambda: graph_of(lambda m, x: m.Reshape(x, [1] * 25)), "25 axes, and the limit is 24"),
    "elements": (lambda: graph_of(lambda m, x: m.Expand(x, [2**30] * 2)), "too large for any card"),
    "memory": (lambda: graph_of(lambda m, x: m.Expand(x, [2**40])), "too large for a cluster's"),
    "folding": (lambda: graph_of(doubled_constant), "too large for a cluster's"),
    "ranges": (lambda: graph_of(many_ranges), "come to over 67108864 numbers"),
    "a range in a looped program": (range_beside_a_free_length, "come to over 67108864 numbers"),
    "tiles": (lambda: graph_of(deep_product), "over 500000 tiles"),
    "a sort": (lambda: graph_of(long_sort), "come to over 67108864 numbers"),
    "axes": (
        lambda: graph_of(lambda m, x: m.Slice(x, *[m.Expand(0, [2**40])] * 2)),
        "the number of starts must be fixed and small",
    ),
    "trips": (lambda: graph_of(counted_loop), "does not end within 100000 trips"),
    "scanned items": (lambda: graph_of(long_scan), "would scan over 16777216 items"),
}


def outcome(name):
    try:
        npu.InferenceSession(REFUSED[name][0](), executor="reference").run(None, X)
    except npu.NpuError as error:
        return str(error)


@pytest.fixture(scope="module")
def call():
    with child_process() as call:
        yield call


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_past_a_limit_is_refused(call, name):
    assert re.search(REFUSED[name][1], call(outcome, name))


def test_primitives_are_counted_in_an_arm_that_may_fail(monkeypatch):
    monkeypatch.setattr(flow_builder, "MAX_PRIMITIVES", 50)

    def write(m, x):
        long, short = (m.subgraph(lambda g, n=n: [g.Sum(*[x] * n)]) for n in (100, 2))
        return m.If(m.IsNaN(x), then_branch=long, else_branch=short)

    with pytest.raises(npu.NpuError, match="over 50 primitives"):
        npu.compile(graph_of(write))


def test_what_is_past_the_limit_on_folding_is_computed_by_the_card(monkeypatch):
    monkeypatch.setattr(folding, "FOLDED_ELEMENTS", 0)
    monkeypatch.setattr(folding, "FOLDED_PER_WEIGHT", 2)
    weights = normal(100)
    model = graph_of(lambda m, x: m.Add(x, m.Neg(m.Abs(m.Neg(weights)))))
    compiled = npu.compile(model, "fp32")
    assert [node.function for node in compiled.graph.nodes if node.function] == ["neg", "add"]
    np.testing.assert_array_equal(npu.InferenceSession(compiled).run(None, X)[0], 1 - abs(weights))


def test_long_chains_of_views_need_no_deep_recursion():
    def write(m, x):
        shape, ones = m.Cast(m.Expand(x, [2]), to=7), m.Expand(np.float32(1), [1, 5000])
        for _ in range(300):
            shape = m.Transpose(m.Reshape(m.Transpose(m.Reshape(shape, [1, 2])), [2, 1]))
            ones = m.Transpose(m.Reshape(ones, [2, -1]))
        return m.MatMul(m.Reshape(x, shape), m.Reshape(ones, [1, -1]))

    (y,) = npu.InferenceSession(graph_of(write), executor="reference").run(None, X)
    np.testing.assert_array_equal(y, np.ones((1, 5000)))


def test_bytes_are_not_summed_deeper_than_int32_holds():
    m = ModelBuilder()
    left, right = m.input("a", [1, "k"], np.uint8), m.input("b", ["k", 1], np.uint8)
    product = m.MatMul(m.DequantizeLinear(left, 1.0), m.DequantizeLinear(right, 1.0))
    session = npu.InferenceSession(m.build(product), executor="reference")

    def run(depth):
        full = np.full((1, depth), 255, np.uint8)
        return session.run(None, {"a": full, "b": full.T})[0].item()

    assert run(33_025) == np.float32(33_025 * 255**2)
    with pytest.raises(npu.NpuError, match="a sum of 33026 products of bytes could wrap"):
        run(33_026)


@pytest.mark.parametrize("executor", ["jit", "reference"])
@pytest.mark.parametrize("rows", [2**40, 2**53])
def test_rows_are_gathered_from_a_table_that_is_too_large_to_store(executor, rows):
    m = ModelBuilder()
    table = m.Expand(m.input("x", [1, 8]), [rows, 8])
    model = m.build(m.Gather(table, m.input("ids", [3], np.int64)))
    feeds = {"x": np.arange(8, dtype=np.float32)[None], "ids": np.array([0, rows - 1, -rows])}
    (gathered,) = npu.InferenceSession(model, executor=executor).run(None, feeds)
    assert gathered.tolist() == [list(range(8))] * 3
