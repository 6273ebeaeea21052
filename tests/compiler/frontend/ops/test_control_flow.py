"""If, Loop, Scan and shapes from data, against ONNX Runtime, and through a .stcm file."""

import json
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.compiler.storage import graph_format
from npu.runtime.execution import flow
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle

TRIP, GOING = ([], np.int64), ([], np.bool_)
TRUE = np.array(True)


@pytest.fixture(params=[("fp16", "jit"), ("fp32", "reference")], ids="-".join)
def check(request, tmp_path):
    precision, executor = request.param

    def compare(model, *feeds):
        npu.compile(model, precision).save(tmp_path / "model.stcm")
        session = npu.InferenceSession(tmp_path / "model.stcm", executor=executor)
        for each in feeds:
            arrays = {name: np.asarray(value) for name, value in each.items()}
            assert_close(session.run(None, arrays), oracle(model, arrays), precision)
        return session

    return compare


def choose(m, condition, if_true, if_false, **options):
    arms = {"then_branch": m.subgraph(if_true), "else_branch": m.subgraph(if_false)}
    return m.If(condition, **arms, **options)


def failure(model, **feeds):
    session = npu.InferenceSession(model)
    with pytest.raises(npu.NpuError) as caught:
        session.run(None, {name: np.asarray(value) for name, value in feeds.items()})
    return str(caught.value)


def test_arms_may_differ_in_length_and_share_weights(check):
    m = ModelBuilder()
    x, weights = m.Relu(m.input("x", ["n", 64])), m.Identity(normal(64, 64))
    y = choose(
        m,
        m.input("c", [], bool),
        lambda g: [g.MatMul(x, weights)],
        lambda g: [g.MatMul(g.Concat(x, x, axis=0), weights)],
    )
    model = m.build(m.Softmax(y), m.Shape(y))
    session = check(model, *({"x": normal(3, 64), "c": c} for c in (True, False, True)))
    assert session.get_outputs()[0].shape == [None, 64]
    assert len(npu.compile(model).weights) < 1.1 * 64 * 64 * 4


def test_an_arm_that_is_not_taken_does_not_run(check):
    m = ModelBuilder()
    index, table = m.input("index", [1], np.int64), normal(4)
    y = choose(m, m.Less(index, [4]), lambda g: [g.Gather(table, index)], lambda g: [[-1.0]])
    check(m.build(y), {"index": [2]}, {"index": [99]})


def test_a_condition_on_fixed_shapes_leaves_one_program():
    m = ModelBuilder()
    x = m.input("x", ["n", 1])
    is_one = m.Equal(m.Gather(m.Shape(x), 1), 1)
    model = m.build(choose(m, is_one, lambda g: [g.Squeeze(x, [1])], lambda g: [x]))
    assert npu.compile(model, shapes={"x": (2, 1)}).programs


def test_an_arm_of_another_rank_fails_only_when_it_is_taken(check):
    m = ModelBuilder()
    x = m.input("x", [2, "n"])
    is_one = m.Equal(m.Gather(m.Shape(x), 1), 1)
    model = m.build(choose(m, is_one, lambda g: [g.Squeeze(x, [1])], lambda g: [x], name="if"))
    check(model, {"x": normal(2, 1)})
    assert failure(model, x=normal(2, 3)) == (
        'node "if": these inputs take a branch that cannot be compiled: '
        "it gives FP32 [2,n], and the other FP32 [2]"
    )


def test_a_long_chain_of_branches_compiles(check):
    m = ModelBuilder()
    x, condition = m.input("x", [2]), m.input("c", [], bool)
    for _ in range(40):
        x = choose(m, condition, lambda g, x=x: [g.Add(x, 1.0)], lambda g, x=x: [g.Sub(x, 1.0)])
    check(m.build(x), {"x": np.ones(2, np.float32), "c": False})


def test_a_loop_grows_its_state_until_its_condition_fails(check):
    m = ModelBuilder()
    step = m.Abs(m.input("step", [1]))

    def body(g, trip, going, total, seen):
        total = g.Add(total, step)
        seen = g.Concat(seen, total, axis=0)
        return [g.Less(g.ReduceSum(seen, keepdims=0), 20.0), total, seen, g.Mul(trip, 2)]

    graph = m.subgraph(body, TRIP, GOING, ([1],), ([None],))
    starts = m.input("starts", [], bool)
    outputs = m.Loop("", starts, [0.0], m.input("seen", ["n"]), body=graph, outputs=3)
    feeds = [{"step": np.float32([x]), "seen": np.ones(2, np.float32)} for x in (1, 7)]
    cases = [each | {"starts": True} for each in feeds] + [feeds[0] | {"starts": False}]
    check(m.build(*outputs), *cases)


def test_a_loops_state_is_not_rounded_to_fp16_on_each_trip():
    m = ModelBuilder()

    def body(g, trip, going, total):
        total = g.Add(total, 0.25)  # In FP16 this would stop growing at 512.
        return [g.Less(total, 600.0), total]

    graph = m.subgraph(body, TRIP, GOING, ([],))
    session = npu.InferenceSession(m.build(m.Loop(1000, TRUE, m.input("x", []), body=graph)))
    assert session.run(None, {"x": 500.0}) == [600.0]


def test_a_float_that_a_branch_gives_as_an_index_keeps_its_digits(check):
    m = ModelBuilder()
    x = m.input("x", [1])

    def arm(g):
        doubled = g.Mul(x, 2.0)
        return [g.Slice(g.Concat(doubled, doubled, axis=0), [1], [2])]

    y = choose(m, m.input("c", [], bool), arm, lambda g: [x])
    check(m.build(m.Cast(y, to=7)), {"x": np.float32([2500.5]), "c": True})


def test_loops_and_branches_nest_and_see_all_outer_names(check):
    m = ModelBuilder()
    x, trips = m.input("x", ["n", 8]), m.input("trips", [], np.int64)
    outer_value = m.Tanh(m.MatMul(x, normal(8, 8)))

    def outer(g, trip, going, y):
        def inner(h, number, going, z):
            is_even = h.Equal(h.Mod(number, 2), 0)
            return [going, choose(h, is_even, lambda k: [k.Add(z, outer_value)], lambda k: [y])]

        z = g.Loop(g.Add(trip, 1), TRUE, y, body=g.subgraph(inner, TRIP, GOING, ([None, 8],)))
        return [going, g.Mul(z, 0.5), g.ReduceMax(z, keepdims=0)]

    graph = m.subgraph(outer, TRIP, GOING, ([None, 8],))
    model = m.build(*m.Loop(trips, TRUE, x, body=graph, outputs=2))
    check(model, {"x": normal(3, 8), "trips": 5}, {"x": normal(1, 8), "trips": 1})


def test_a_body_may_take_a_shape_from_its_trips_number(check):
    m = ModelBuilder()
    x = m.input("x", ["n"])

    def body(g, trip, going):
        return [going, g.ReduceSum(g.Slice(x, [0], g.Unsqueeze(g.Add(trip, 1), [0])), keepdims=0)]

    model = m.build(m.Loop(m.Size(x), TRUE, body=m.subgraph(body, TRIP, GOING)))
    assert check(model, {"x": normal(4)}).get_outputs()[0].shape == ["n"]


@pytest.mark.parametrize("seed", range(6))
def test_a_scan_takes_any_axes_and_directions(check, seed):
    first, second, third, fourth = np.random.default_rng(seed).integers(2, size=4).tolist()
    m = ModelBuilder()

    def body(g, total, item):
        total = g.Tanh(g.Add(g.MatMul(total, normal(3, 3, scale=0.5)), item))
        return [total, g.Neg(total)]

    shape = [3, "steps"] if first else ["steps", 3]
    ways = {"scan_input_axes": [first], "scan_input_directions": [second]}
    ways |= {"scan_output_axes": [third], "scan_output_directions": [fourth]}
    graph = m.subgraph(body, ([3],), ([3],))
    outputs = m.Scan(
        normal(3), m.input("x", shape), body=graph, num_scan_inputs=1, outputs=2, **ways
    )
    check(m.build(*outputs), *({"x": normal(3, n) if first else normal(n, 3)} for n in (1, 7)))


def test_a_shape_computed_through_floats_leaves_the_network_whole(check):
    m = ModelBuilder()
    x = m.input("x", ["n", 8])
    half = m.Cast(m.Floor(m.Mul(m.Cast(m.Gather(m.Shape(x), [0]), to=1), 0.5)), to=7)
    model = m.build(m.MatMul(m.Slice(m.MatMul(x, normal(8, 8)), [0], half), normal(8, 2)))
    check(model, {"x": normal(5, 8)}, {"x": normal(8, 8)})
    measuring, network = npu.compile(model).stages.segments
    assert (len(measuring.inputs), len(network.inputs)) == (0, 1)


def test_lengths_whose_formulas_would_double_at_each_layer_compile(check):
    m = ModelBuilder()
    x = m.input("x", ["n"])
    for _ in range(14):
        x = m.Concat(m.Slice(x, [-5], [1000]), m.Slice(x, [1], [-2], [0], [2]), axis=0)
    check(m.build(x), {"x": normal(9)}, {"x": normal(40)})


def test_an_overflow_inside_a_loop_is_repeated_in_fp32(caplog):
    m = ModelBuilder()
    ones = np.ones((4, 4), np.float32)

    def body(g, trip, going, y):
        return [going, g.MatMul(g.MatMul(y, 10 * ones, name="grows"), ones)]

    model = m.build(
        m.Loop(4, TRUE, m.input("x", [1, 4]), body=m.subgraph(body, TRIP, GOING, ([1, 4],)))
    )
    assert_close(
        npu.InferenceSession(model, "fp16").run(None, {"x": ones[:1]}),
        oracle(model, {"x": ones[:1]}),
    )
    assert "/grows" in caplog.text


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(flow, "MAX_TRIPS", 50)
    m = ModelBuilder()
    body = m.subgraph(lambda g, trip, going, y: [going, g.Neg(y)], TRIP, GOING, ([1],))
    model = m.build(m.Loop("", TRUE, m.input("x", [1]), body=body, name="spin"))
    assert failure(model, x=normal(1)) == 'node "spin": the loop does not end within 50 trips'


def test_outputs_of_changing_shapes_cannot_be_stacked():
    m = ModelBuilder()
    body = m.subgraph(lambda g, trip, going: [going, g.Range(0, trip, 1)], TRIP, GOING)
    model = m.build(m.Loop(m.input("n", [], np.int64), TRUE, body=body))
    assert "cannot stack outputs of the shapes [0] and [1]" in failure(model, n=2)


def test_sequences_of_different_lengths_cannot_be_scanned():
    m = ModelBuilder()
    body = m.subgraph(lambda g, a, b: [g.Add(a, b)], ([],), ([],))
    model = m.build(m.Scan(m.input("a", ["n"]), m.input("b", ["k"]), body=body, num_scan_inputs=2))
    assert "sequences of 2 and 3 items" in failure(model, a=normal(2), b=normal(3))


@pytest.mark.parametrize("shape", [[-2, 3], [2**40, 2**40], [2**62, 4]])
def test_an_impossible_shape_in_the_data_is_refused(shape):
    m = ModelBuilder()
    assert failure(m.build(m.ConstantOfShape(m.input("shape", [2], np.int64))), shape=shape)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_a_stored_graph_that_is_rewired_is_refused_or_runs(seed):
    m = ModelBuilder()
    x = m.input("x", ["n"])

    def body(g, trip, going, seen):
        longer = choose(g, g.Less(trip, 1), lambda h: [h.Concat(seen, x, axis=0)], lambda h: [seen])
        return [going, longer, g.ReduceSum(g.Slice(longer, [0], g.Unsqueeze(trip, [0])))]

    graph = m.subgraph(body, TRIP, GOING, ([None],))
    compiled = npu.compile(m.build(*m.Loop(3, TRUE, x, body=graph, outputs=2)))
    random, opened = np.random.default_rng(seed), 0
    for _ in range(150):
        record = json.loads(graph_format.encode(compiled.graph))
        number = random.integers(1, len(record["nodes"]))
        inputs, attributes = (record["nodes"][number][key] for key in ("inputs", "attributes"))
        if counts := [key for key, value in attributes.items() if isinstance(value, int)]:
            attributes[random.choice(counts)] += int(random.integers(-1, 2))
        if inputs:
            inputs[random.integers(len(inputs))] = int(random.integers(number))
        with suppress(npu.NpuError):
            decoded = graph_format.decode(json.dumps(record).encode(), compiled.weights)
            opened += 1
            session = npu.InferenceSession(replace(compiled, graph=decoded), executor="reference")
            session.run(None, {"x": normal(2)})
    assert 0 < opened < 150


def test_a_stored_length_must_have_a_definition():
    m = ModelBuilder()
    compiled = npu.compile(m.build(m.Flatten(m.input("x", ["n", 2]), axis=0)))
    data = graph_format.encode(compiled.graph).replace(b"2*n", b"2*k")
    with pytest.raises(npu.NpuError, match="malformed"):
        graph_format.decode(data, compiled.weights)
