"""Convolution, its transpose and pooling with seeded attributes, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import npu
from tests.support.onnx_models import ModelBuilder, assert_close, normal
from tests.support.operator_checks import Choices, agree


def image(m, random, channels, rank):
    """Two feeds, which differ in every length that the model leaves open."""
    shape = [random.integers(1, 2), channels, *random.integers(7, 10, rank)]
    declared = ["batch", *random.declared(shape, 2)[1:]]
    other = [n + isinstance(name, str) for n, name in zip(shape, declared, strict=True)]
    return m.input("x", declared), [{"x": normal(*each)} for each in (shape, other)]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_convolutions(kind, seed):
    random = Choices(seed)
    m, rank = ModelBuilder(random.one_of(7, 11, 22)), random.integers(1, 3)
    groups, depth, width = random.integers(1, 3, 3)
    x, runs = image(m, random, groups * depth, rank)
    sizes, steps = random.integers(1, 3, rank), random.integers(1, 3, rank)
    options = {"pads": random.integers(0, 2, 2 * rank), "dilations": random.integers(1, 3, rank)}
    if random.integers(0, 2) == 0:
        options = {"auto_pad": random.one_of("SAME_UPPER", "SAME_LOWER", "VALID")}
        sizes = list(map(max, sizes, steps))
    elif kind == "ConvTranspose":
        options["output_padding"] = [random.integers(0, step - 1) for step in steps]
    shape = (groups * width, depth) if kind == "Conv" else (groups * depth, width)
    operands = normal(*shape, *sizes, seed=1), random.one_of("", normal(groups * width, seed=2))
    agree(m.build(m.node(kind, x, *operands, group=groups, strides=steps, **options)), *runs)


@pytest.mark.parametrize("wanted", [[11, 12], [10, 9], [9, 13]])
def test_transposed_convolution_crops_to_its_output_shape(wanted):
    m = ModelBuilder()
    x, weights = m.input("x", ["batch", 2, 5, 6]), normal(2, 3, 3, 3)
    y = m.ConvTranspose(x, weights, normal(3), strides=[2, 2], output_shape=wanted)
    agree(m.build(y), {"x": normal(2, 2, 5, 6)})


def test_an_absurd_stride_is_refused_before_memory_runs_out():
    m = ModelBuilder()
    y = m.ConvTranspose(m.input("x", [1, 2, 5]), normal(2, 2, 3), strides=[1 << 40])
    with pytest.raises(npu.NpuError, match="filters too large"):
        npu.compile(m.build(y))


def test_a_decoder_stage_of_real_size():
    m = ModelBuilder()
    x, weights = m.input("x", ["batch", 64, "h", "w"]), normal(64, 48, 3, 3, scale=0.1)
    y = m.ConvTranspose(x, weights, normal(48), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])
    agree(m.build(m.Relu(y)), {"x": normal(1, 64, 96, 100)}, precision="fp16")


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool", "LpPool"])
def test_pooling(kind, seed):
    random = Choices(seed)
    m, rank = ModelBuilder(random.one_of(8, 19, 22)), random.integers(1, 3)
    x, runs = image(m, random, 3, rank)
    options = {
        "MaxPool": {"storage_order": random.one_of(0, 1), "outputs": 2},
        "AveragePool": {"count_include_pad": random.one_of(0, 1)},
        "LpPool": {"p": random.integers(1, 3)},
    }[kind]
    options |= {"kernel_shape": random.integers(2, 3, rank), "strides": random.integers(1, 3, rank)}
    options["pads"] = random.integers(0, 1, 2 * rank)
    if m.opset >= 19:
        options |= {"ceil_mode": random.one_of(0, 1), "dilations": random.integers(1, 2, rank)}
    y = m.node(kind, x, **options)
    agree(m.build(*(y if kind == "MaxPool" else [y])), *runs)


def test_positions_of_maxima_survive_fp16():
    """A maximum that is rounded when it is stored equals none of the elements."""
    m = ModelBuilder()
    x = m.input("x", [1, 4, 300, 300])
    pooled = m.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], outputs=2)
    flat = m.Reshape(x, [1, -1])
    outputs = m.Relu(pooled[0]), pooled[1], m.ArgMax(flat, axis=1), m.Hardmax(flat)
    agree(m.build(*outputs), {"x": normal(1, 4, 300, 300)}, precision="fp16")


@pytest.mark.parametrize("seed", range(4))
def test_columns_add_up_to_an_image(seed):
    random, m = Choices(seed), ModelBuilder(18)
    rank = random.integers(2, 3)
    space = np.array(random.integers(5, 8, rank))
    block, steps, gaps = (np.array(random.integers(1, n, rank)) for n in (3, 2, 2))
    pads = random.integers(0, 2, 2 * rank)
    places = (space + pads[:rank] + pads[rank:] - (block - 1) * gaps - 1) // steps + 1
    x = m.input("x", ["batch", "rows", "places"])
    y = m.Col2Im(x, space, block, strides=steps, dilations=gaps, pads=pads)
    model, feeds = m.build(y), {"x": normal(2, 2 * block.prod(), places.prod())}
    # In three dimensions with uneven pads, ONNX Runtime departs from ONNX's own answer.
    expected = ReferenceEvaluator(model).run(None, feeds)
    assert_close(npu.InferenceSession(model).run(None, feeds), expected)
