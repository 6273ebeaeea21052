"""Lazy weights give the bits that whole arrays do, and are never in memory whole."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import npu
from npu.compiler.frontend import tensors
from npu.compiler.ir.constants import lazy, lazy_ops
from npu.compiler.ir.constants.lazy import Lazy
from npu.compiler.options import CompileOptions
from npu.compiler.storage import graph_format
from npu.runtime.loading.models import open_model
from tests.support import large_models
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle


@pytest.fixture
def small_chunks(monkeypatch):
    def set_to(elements):
        for module in (lazy, lazy_ops):
            monkeypatch.setattr(module, "CHUNK_ELEMENTS", elements)

    return set_to


def random_shape(rng, size):
    shape = [1] * rng.integers(1, 5)
    for factor in range(2, size + 1):
        while size % factor == 0:
            shape[rng.integers(len(shape))] *= factor
            size //= factor
    return tuple(shape)


def random_step(rng, x, array):
    """One operation on a lazy tensor, and NumPy's on its array."""
    axis = int(rng.integers(array.ndim))
    length = array.shape[axis]
    match rng.integers(6):
        case 0:
            shape = random_shape(rng, array.size)
            return lazy_ops.reshaped(x, shape), array.reshape(shape)
        case 1:
            order = rng.permutation(array.ndim).tolist()
            return lazy_ops.transposed(x, order), array.transpose(order)
        case 2:
            positions = range(rng.integers(length // 2 + 1), length)[:: rng.choice([1, 2, -1, -3])]
            return lazy_ops.sliced(x, axis, positions), array.take(positions, axis)
        case 3:
            other = array.take([0], axis)
            return lazy_ops.concatenated([other, x], axis), np.concatenate([other, array], axis)
        case 4:
            other = array.sum(axis, array.dtype, keepdims=True)
            np.testing.assert_array_equal(lazy_ops.reduced("add", x, (axis,)), other, strict=True)
            return lazy_ops.mapped(np.subtract, array.dtype, other, x), other - array
    rows = rng.integers(-len(array), len(array), [(3,), (2, 2)][rng.integers(2)])
    return lazy_ops.gathered(x, rows), array[rows]


@pytest.mark.parametrize("seed", range(150))
def test_any_box_of_any_chain_of_operations_is_numpys(seed, small_chunks):
    rng = np.random.default_rng(seed)
    small_chunks(int(rng.choice([5, 16, 64])))
    array = rng.permutation(360).astype(np.int32).reshape(random_shape(rng, 360))
    x = Lazy.of(array)
    for _ in range(5):
        x, array = random_step(rng, x, array)
    box = tuple(slice(*sorted(rng.choice(size + 1, 2, False).tolist())) for size in array.shape)
    np.testing.assert_array_equal(x[box], array[box], strict=True)
    lazy.copy_to(found := np.zeros_like(array), x)
    np.testing.assert_array_equal(found, array, strict=True)


def bytes_of(*shape, dtype=np.int8):
    return np.random.default_rng(0).integers(0, 256, shape).astype(dtype)


def product_with(write):
    m = ModelBuilder(21)
    return m.build(m.MatMul(m.input("x", ["n", 96]), write(m)))


def convolution(groups):
    m = ModelBuilder()
    y = m.Conv(m.input("x", [1, 32, 5, 5]), normal(70, 32 // groups, 3, 3), group=groups)
    statistics = normal(70, seed=1), normal(70, seed=2), normal(70, seed=3), 1 + normal(70) ** 2
    return m.build(m.BatchNormalization(y, *statistics))


def integer_product():
    m = ModelBuilder()
    x = m.input("x", ["n", 99], np.uint8)
    return m.build(m.MatMulInteger(x, bytes_of(99, 70), np.uint8(3), np.int8(-2)))


def weight_norm(m):
    w = m.Transpose(normal(70, 96))
    return m.Div(w, m.ReduceL2(w, [0]))


def doubled_over_and_over(m):
    """Unless results were kept, this would take 2^100 reads."""
    w = m.Identity(normal(96, 70))
    for _ in range(100):
        w = m.Mul(m.Add(w, w), 0.5)
    return w


FOLDED = {
    "halves": lambda m: m.Cast(normal(96, 70).astype(np.float16), to=TensorProto.FLOAT),
    "split": lambda m: m.Split(normal(96, 210), axis=1, num_outputs=3, outputs=3)[1],
    "stacked": lambda m: m.Transpose(m.Gather(normal(3, 70, 96), -1)),
    "joined": lambda m: m.Concat(normal(96, 70), m.Transpose(normal(65, 96)), axis=1),
    "per axis": lambda m: m.DequantizeLinear(bytes_of(96, 70), normal(96), bytes_of(96), axis=0),
    "per block": lambda m: m.DequantizeLinear(bytes_of(96, 70), normal(96, 5), block_size=16),
    "weight norm": weight_norm,
    "doubled": doubled_over_and_over,
}
MODELS = {name: product_with(write) for name, write in FOLDED.items()} | {
    "convolution": convolution(1),
    "groups": convolution(2),
    "integers": integer_product(),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", MODELS)
def test_lazy_weights_compile_to_the_bits_of_whole_ones(name, precision, small_chunks, monkeypatch):
    model, options = MODELS[name], CompileOptions(precision)
    small_chunks(500)
    found = open_model(model.SerializeToString(), options)
    monkeypatch.setattr(tensors, "MAX_GROWTH_ELEMENTS", np.inf)
    expected = open_model(model, options)
    assert graph_format.encode(found.graph) == graph_format.encode(expected.graph)
    np.testing.assert_array_equal(found.weights, expected.weights)


SIZE_BYTES = 48 << 20


def peak_bytes(function):
    """Of Python's and NumPy's memory. The pool of weights is mapped, so it does not count."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("write", "is_external", "precision"),
    [
        (large_models.layers, False, "fp32"),
        (large_models.transposed_halves, True, "fp32"),
        (large_models.constant_nodes, False, "fp16"),
        (large_models.one_table, False, "fp16"),
        (large_models.one_matrix, True, "fp32"),
        (large_models.one_quantised_matrix, True, "fp16"),
    ],
)
def test_compiling_and_saving_hold_no_copy_of_the_weights(tmp_path, write, is_external, precision):
    path, saved = tmp_path / "m.onnx", tmp_path / "m.stcm"
    feeds = large_models.save(write, SIZE_BYTES, path, is_external)
    npu.compile(MODELS["joined"])  # Imports would count.
    assert peak_bytes(lambda: npu.compile(path, precision).save(saved)) < SIZE_BYTES / 8
    assert peak_bytes(lambda: open_model(saved)) < SIZE_BYTES / 8
    assert_close(npu.InferenceSession(saved).run(None, feeds), oracle(path, feeds), precision)


def test_a_general_graph_extends_the_weights_in_place(tmp_path):
    m = ModelBuilder()
    x, y = (m.input(name, ["n", 96]) for name in "xy")
    lengths = m.Concat(m.Shape(x, end=1), m.Shape(y, end=1), axis=0)
    difference = m.Cast(m.Sub(*m.Split(lengths, outputs=2)), to=TensorProto.FLOAT)
    onnx.save(m.build(m.MatMul(x, normal(96, 700)), m.Mul(difference, 0.25)), tmp_path / "m.onnx")
    usual = open_model(tmp_path / "m.onnx")
    before, general = usual.weights.copy(), usual.generalised()
    assert len(general.weights) > len(usual.weights)
    assert general.weights.ctypes.data == usual.weights.ctypes.data
    np.testing.assert_array_equal(usual.weights, before)
    feeds = {"x": normal(2, 96), "y": normal(5, 96)}
    expected = oracle(tmp_path / "m.onnx", feeds)
    assert_close(npu.InferenceSession(general).run(None, feeds), expected)
