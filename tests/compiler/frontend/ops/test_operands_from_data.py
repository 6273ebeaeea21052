"""Axes, bounds, pads and shapes, as constants and as inputs, against ONNX Runtime."""

import numpy as np
import pytest

import npu
from tests.support.onnx_models import ModelBuilder, normal
from tests.support.operator_checks import Choices, agree

END = np.iinfo(np.int64).max


def check(random, kind, shape, *operands, opset=19, **attributes):
    """Each list among the operands is a constant or an input, by chance."""
    m, feeds = ModelBuilder(opset), {"x": normal(*shape)}
    names = [m.input("x", random.declared(shape))]
    for number, each in enumerate(operands):
        if isinstance(each, list) and random.integers(0, 2):
            feeds[f"p{number}"] = np.array(each, np.int64)
            each = m.input(f"p{number}", [len(each)], np.int64)
        names.append(each)
    y = m.node(kind, *names, **attributes)
    agree(m.build(*(y if isinstance(y, list) else [y])), feeds)


@pytest.mark.parametrize("seed", range(20))
def test_slice(seed):
    random = Choices(seed)
    count = random.integers(1, 3)
    starts = [random.one_of(random.integers(-8, 8), 0, END, -END) for _ in range(count)]
    ends = [random.one_of(random.integers(-8, 8), 99, -END - 1) for _ in range(count)]
    steps = [random.one_of(1, 2, 3, -1, -2) for _ in range(count)]
    check(random, "Slice", (5, 6, 7), starts, ends, random.axes(3, count), steps)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode, seed):
    random = Choices(seed)
    count = random.integers(1, 3)
    pads = random.integers(0 if mode == "wrap" else -1, 3, 2 * count)
    check(random, "Pad", (6, 7, 8), pads, np.float32(1.5), random.axes(3, count), mode=mode)


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_pads_longer_than_the_axis(mode):
    m, x = ModelBuilder(19), normal(3, 2)
    session = npu.InferenceSession(m.build(m.Pad(m.input("x", [3, 2]), [7, 0, 4, 5], mode=mode)))
    expected = np.pad(x, [(7, 4), (0, 5)], mode)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, 1e-3)


@pytest.mark.parametrize("kind", ["Sum", "Mean", "Max", "Prod", "L1", "L2", "LogSumExp"])
@pytest.mark.parametrize("seed", range(2))
def test_reductions(kind, seed):
    random = Choices([seed, *kind.encode()])
    axes = random.axes(5, random.integers(1, 4))
    check(random, f"Reduce{kind}", (2, 3, 1, 4, 2), axes, keepdims=seed)


@pytest.mark.parametrize("seed", range(4))
def test_shapes(seed):
    random = Choices(seed)
    check(random, "Reshape", (2, 3, 4), random.one_of([0, -1], [4, 0, 2], [-1, 0, 2, 1], [24]))
    check(random, "Unsqueeze", (2, 3), random.axes(4, 2))
    check(random, "Squeeze", (1, 3, 1, 1, 2), random.one_of([0], [-2, 0], [2, 3, 0]))
    check(random, "Expand", (3, 1), random.one_of([2, 1, 4], [3, 0], [1]))
    check(random, "Tile", (2, 3), random.integers(0, 3, 2))
    check(random, "Split", (2, 7), random.one_of([3, 4], [0, 7]), axis=1, outputs=2)


def test_a_range_of_floats():
    m, names = ModelBuilder(), ("start", "limit", "step")
    model = m.build(m.Range(*(m.input(name, []) for name in names)))
    bounds = np.float32([[0, 1, 0.1], [5, -2, -0.7], [3, 1, 1], [0.1, 0.7, 0.2]])
    agree(model, *({name: row[at, ...] for at, name in enumerate(names)} for row in bounds))


def test_a_step_from_data_survives_a_file(tmp_path):
    m, x = ModelBuilder(), np.arange(9)
    y = m.Slice(m.input("x", ["n"], np.int64), [7], [0], [0], m.input("step", [1], np.int64))
    npu.compile(m.build(y)).save(tmp_path / "slice.stcm")
    session = npu.InferenceSession(tmp_path / "slice.stcm")
    for step in (-3, -1, 2):
        assert session.run(None, {"x": x, "step": np.array([step])})[0].tolist() == [*x[7:0:step]]


def test_constant_operands_need_no_measuring():
    m = ModelBuilder(19)
    x = m.Slice(m.input("x", ["batch", "n"]), [-1], [-END], [1], [-2])
    x = m.Pad(m.Unsqueeze(x, [1]), [1, 1], "", [-1], mode="reflect")
    assert npu.compile(m.build(m.ReduceSum(m.Reshape(x, [0, -1]), [1]))).graph.is_straight_line


@pytest.mark.parametrize(
    ("kind", "before", "bad"),
    [
        ("Reshape", [], [-1, -1]),
        ("Reshape", [], [-2, -3]),
        ("Reshape", [], [4, -1]),
        ("Reshape", [], [1, 6, 0]),
        ("Squeeze", [], [0]),
        ("Unsqueeze", [], [1, -3]),
        ("ReduceSum", [], [2]),
        ("ReduceSum", [], [-3]),
        ("Slice", [[0], [1]], [2]),
        ("Slice", [[0], [1], [0]], [0]),
        ("Split", [], [1]),
        ("Pad", [], [-2, 0, -1, 0]),
        ("Pad", [], [END, 0, END, 0]),
        ("Expand", [], [2, 2]),
        ("Expand", [], [-1, 2, 3]),
        ("Tile", [], [-1, -1]),
        ("Tile", [], [1 << 40, 1 << 40]),
    ],
)
def test_bad_data_is_an_error(kind, before, bad):
    m = ModelBuilder(18)
    y = m.node(kind, m.input("x", [2, 3]), *before, m.input("p", [len(bad)], np.int64))
    session = npu.InferenceSession(m.build(y))
    with pytest.raises(npu.NpuError):
        session.run(None, {"x": normal(2, 3), "p": np.array(bad)})


def test_a_squeeze_without_axes_runs_while_its_rank_holds():
    m = ModelBuilder()
    model = m.build(m.Squeeze(m.input("x", ["batch", 1, 3])))
    agree(model, {"x": normal(2, 1, 3)})
    with pytest.raises(npu.NpuError, match="export it with axes"):
        npu.InferenceSession(model).run(None, {"x": normal(1, 1, 3)})
