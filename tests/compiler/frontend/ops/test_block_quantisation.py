"""MatMulNBits, MatMulBnb4 and GatherBlockQuantized against ONNX Runtime."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import npu
from npu.errors import ModelError
from tests.support.narrow_models import (
    MICROSOFT,
    assert_near,
    bnb4,
    built,
    n_bits,
    product_model,
    random_bytes,
    random_codes,
    scales,
)
from tests.support.onnx_models import ModelBuilder, normal, oracle
from tests.support.operator_checks import Choices


def check(model, feeds, tolerance=1e-5):
    (actual,), (expected,) = npu.InferenceSession(model).run(None, feeds), oracle(model, feeds)
    assert_near(actual, expected, tolerance)


@pytest.mark.parametrize(
    ("bits", "zeros"),
    [(2, None), (2, "packed"), (4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")],
)
def test_matmul_n_bits(bits, zeros):
    pick = Choices(bits + len(zeros or ""))
    depth, columns, block = pick.integers(70, 200), pick.integers(60, 90), pick.one_of(16, 32, 256)
    write = partial(n_bits, bits=bits, block=block, zeros=zeros, bias=normal(columns))
    check(product_model(write, depth, columns), {"x": normal(3, depth)})


def test_matmul_n_bits_in_fp16():
    model = product_model(partial(n_bits, dtype=np.float16), 96, 70, dtype=np.float16)
    check(model, {"x": normal(3, 96).astype(np.float16)}, 2e-3)


def test_matmul_n_bits_of_few_weights_and_of_a_vector():
    m = ModelBuilder()
    check(built(m, n_bits(m, m.input("x", [20]), 20, 3)), {"x": normal(20)})


def test_groups_may_be_in_any_order():
    groups = np.random.default_rng(0).permutation(96).astype(np.int32) // 32
    write = partial(n_bits, zeros="float", groups=groups)
    check(product_model(write, 96, 70), {"x": normal(3, 96)})


@pytest.mark.parametrize(("kind", "depth", "columns"), [(0, 128, 70), (1, 96, 71), (1, 67, 71)])
def test_matmul_bnb4(kind, depth, columns):
    check(product_model(partial(bnb4, kind=kind), depth, columns), {"x": normal(3, depth)})


def test_matmul_bnb4_without_its_transpose():
    """ONNX Runtime's CPU kernel transposes whatever `transB` says, so it gives only the weights."""
    (weights,) = oracle(product_model(bnb4, 128, 70), {"x": np.eye(128, dtype=np.float32)})
    m, x = ModelBuilder(), normal(3, 70)
    session = npu.InferenceSession(built(m, bnb4(m, m.input("x", [3, 70]), 128, 70, transB=0)))
    assert_near(*session.run(None, {"x": x}), x @ weights.T)


def lookup(data, steps, *zeros, **attributes):
    m = ModelBuilder(21)
    ids = m.input("ids", ["n", 2], np.int64)
    return built(m, m.GatherBlockQuantized(data, ids, steps, *zeros, **attributes, **MICROSOFT))


IDS = {"ids": np.array([[0, 5], [-1, 39], [5, 17]])}


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_of_packed_bytes(bits, has_zeros):
    zeros = [random_bytes(60, -(-3 * bits // 8), seed=1)] * has_zeros
    check(lookup(random_bytes(60, 12 * bits), scales(60, 3), *zeros, bits=bits, block_size=32), IDS)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("gather_axis", "axis"), [(0, 2), (0, 0), (2, 0), (-1, -1)])
def test_gather_of_4_bit_integers(dtype, gather_axis, axis):
    shape, grid = (41, 3, 45), [41, 3, 45]
    grid[axis] = 3
    operands = random_codes(shape, dtype), scales(*grid), random_codes(grid, dtype, 1)
    check(lookup(*operands, gather_axis=gather_axis, quantize_axis=axis, block_size=16), IDS)


@pytest.mark.parametrize("width", [16, 128])
def test_gather_of_fp8(width):
    data = random_codes((60, width), ml_dtypes.float8_e4m3fn)
    check(lookup(data, scales(60, 1), block_size=0), IDS)


def test_a_gather_has_the_type_of_its_scales():
    check(lookup(random_bytes(99, 32), scales(99, 2, dtype=np.float16), block_size=32), IDS, 1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"K": 128}, r"its weights must be UINT8 \[70,64\]"),
        ({"N": 0}, "N and K must be positive"),
        ({"bits": 3}, "bits must be 2, 4 or 8"),
        ({"block_size": 24}, "power of two"),
        ({"block_size": 1 << 60}, "its weights must be"),
        ({"weight_prepacked": 1}, "prepacked for a GPU"),
    ],
)
def test_attributes_that_do_not_suit_the_weights_are_rejected(change, message):
    model = product_model(partial(n_bits, weight_prepacked=0), 96, 70)
    for each in model.graph.node[0].attribute:
        each.i = change.get(each.name, each.i)
    with pytest.raises(ModelError, match=message):
        npu.compile(model)


def test_uneven_groups_are_rejected_by_name():
    with pytest.raises(ModelError, match="g_idx must put K=96 rows in groups of 32"):
        npu.compile(product_model(partial(n_bits, groups=np.zeros(96, np.int32)), 96, 70))


def test_a_gather_with_too_few_scales_is_rejected():
    with pytest.raises(ModelError, match=r"scales and zero points for \[60, 3\]"):
        npu.compile(lookup(random_bytes(60, 48), scales(60, 2), block_size=32))
