"""Each of the JIT's native kernels against the reference interpreter."""

import math
from itertools import permutations

import numpy as np
import pytest

from npu.emulator.reference import ReferenceExecutor
from npu.isa.dtypes import DType
from npu.isa.functions import FUNCTIONS, REDUCTIONS, result_type
from npu.isa.instructions import Copy, Matmul, Step, Vector
from npu.isa.status import Status, StatusWord
from tests.support.onnx_models import normal
from tests.support.programs import elements, new_memory, on_npcs, program, tile

pytestmark = pytest.mark.usefixtures("preloaded")

REGISTER_TYPES = [dtype for dtype in DType if dtype is not DType.FP16]
SLOT_BYTES = 1 << 18


def run(executor, instruction, operands):
    """The target and the status, having checked that nothing else in L1 changed."""
    memory = new_memory()
    memory.l1[0] = 0xA5
    for place, values in operands:
        elements(memory, place)[...] = values
    before = memory.l1[0].copy()
    outcome = executor(program(on_npcs([instruction]))).run(memory, StatusWord())
    result = elements(memory, instruction.target).copy()
    if instruction.target.space == "l1":
        instruction.target.array(before)[...] = elements(memory, instruction.target)
    assert np.array_equal(before, memory.l1[0])
    return result, outcome.status


def evaluate(executor, steps, arrays, dtype, row_axes=()):
    inputs = [tile("l1", i * SLOT_BYTES, *x.shape, dtype=DType.of(x)) for i, x in enumerate(arrays)]
    shape = arrays[0].shape
    reduced = [1 if axis in row_axes else size for axis, size in enumerate(shape)]
    target = tile("l1", 3 * SLOT_BYTES, *reduced, dtype=dtype)
    vector = Vector(shape, tuple(inputs), (), tuple(steps), row_axes, target)
    return run(executor, vector, zip(inputs, arrays, strict=True))


def edge_values(dtype):
    if dtype.kind == "f":
        sizes = [0, 1e-7, 0.3, 0.5, 1, 1.5, 2.5, 7, 88.5, 300, 7e4, 2**31, 2**63, 3e38, math.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), math.nan], dtype.numpy)
    if dtype is DType.BOOL:
        return np.array([False, True, True])
    limits = np.iinfo(dtype.numpy)
    small = np.array([0, 1, 2, 7, 100, -1, -2, -7]).astype(dtype.numpy)
    return np.append(small, np.array([limits.min, limits.max], dtype.numpy))


def assert_same(actual, expected):
    if expected.dtype.kind == "f":
        limits = np.finfo(expected.dtype)
        np.testing.assert_allclose(actual, expected, 4 * limits.eps, limits.tiny, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.slow
def test_a_function_agrees_on_edge_values_of_every_type(jit, name):
    function = FUNCTIONS[name]
    for dtype in (each for each in REGISTER_TYPES if each.kind in function.kinds):
        arrays = [each.ravel() for each in np.meshgrid(*[edge_values(dtype)] * function.arity)]
        result = result_type(name, [dtype] * function.arity)
        steps = [Step(name, result, tuple(range(function.arity)))]
        actual, expected = (evaluate(e, steps, arrays, result)[0] for e in (jit, ReferenceExecutor))
        assert_same(actual, expected)


@pytest.mark.parametrize("source", REGISTER_TYPES)
@pytest.mark.slow
def test_every_cast_agrees_on_edge_values(jit, source):
    for dtype in DType:
        steps, arrays = [Step("cast", dtype, (0,))], [edge_values(source)]
        actual, expected = (evaluate(e, steps, arrays, dtype)[0] for e in (jit, ReferenceExecutor))
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("bits", [np.int16, np.uint32, np.int64])
def test_a_bit_cast_goes_to_floats_and_back(jit, bits):
    floats = np.array([0.0, -0.0, 1e-7, -2.5, 65504, math.inf], f"f{bits().itemsize}")
    for executor in (jit, ReferenceExecutor):
        for x, y in ((floats, floats.view(bits)), (floats.view(bits), floats)):
            result, _ = evaluate(executor, [Step("bitcast", DType.of(y), (0,))], [x], DType.of(y))
            assert result.tobytes() == y.tobytes()


def test_integer_division_never_traps(jit):
    lowest = np.iinfo(np.int32).min
    arrays = [np.array([7, -7, 7, lowest], np.int32), np.array([2, 2, 0, -1], np.int32)]
    quotients, _ = evaluate(jit, [Step("div", DType.INT32, (0, 1))], arrays, DType.INT32)
    assert quotients.tolist() == [3, -3, 0, lowest]


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "erf", "tanh"])
def test_polynomials_are_within_four_units_in_the_last_place(jit, name):
    ranges = np.linspace(-87, 88, 20_000), np.linspace(-5, 5, 30_000), np.logspace(-30, 0, 2000)
    x, exact = np.concatenate(ranges).astype(np.float32), getattr(math, name)
    if name.startswith("log"):
        x = np.append(
            x[x > (0 if name == "log" else -1)], np.logspace(-45, 38, 5000, dtype=x.dtype)
        )
    actual, _ = evaluate(jit, [Step(name, DType.FP32, (0,))], [x], DType.FP32)
    expected = np.array([exact(each) for each in x.tolist()])
    assert (np.abs(actual - expected) / np.spacing(np.abs(expected).astype(np.float32))).max() <= 4


def test_every_fp16_value_widens_exactly(jit):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(evaluate(jit, [], [halves], DType.FP32)[0], halves)


def test_a_store_to_fp16_rounds_ties_to_even(jit):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    for x in (ties, -np.nextafter(ties, 0), np.nextafter(ties, np.inf)):
        np.testing.assert_array_equal(evaluate(jit, [], [x], DType.FP16)[0], x.astype(np.float16))


@pytest.mark.parametrize("position", [0, 36])
@pytest.mark.parametrize(
    ("value", "status"),
    [(65519, "OK"), (math.inf, "OK"), (math.nan, "OK"), (65520, "OVERFLOW"), (-1e30, "OVERFLOW")],
)
def test_only_a_store_that_makes_a_finite_value_infinite_overflows(jit, position, value, status):
    x = np.ones(37, np.float32)
    x[position] = value
    for executor in (jit, ReferenceExecutor):
        assert evaluate(executor, [], [x], DType.FP16)[1] is Status[status]


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("row_axes", [(0,), (2,), (0, 2), (0, 1, 2)])
def test_a_reduction_agrees_along_any_axes(jit, name, row_axes):
    x = np.random.default_rng(0).choice([-3, -1, 1, 5], (3, 2, 19))
    for dtype in (DType.INT64, DType.UINT8):
        steps, arrays = [Step(name, dtype, (0,), reduces=True)], [x.astype(dtype.numpy)]
        results = [evaluate(e, steps, arrays, dtype, row_axes)[0] for e in (jit, ReferenceExecutor)]
        np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("dtype", [DType.FP16, DType.FP32])
def test_a_matmul_agrees_for_every_height_of_block(jit, dtype):
    for rows in (*range(1, 10), 17, 50):
        left, right = (
            tile("l1", 0, 2, rows, 37, dtype=dtype),
            tile("l1", SLOT_BYTES, 2, 3, 37, 32, dtype=dtype),
        )
        sums = tile("im", 0, 2, rows, 96)
        operands = [(each, normal(*each.shape, seed=rows)) for each in (left, right, sums)]
        matmul = Matmul(left, right, sums, accumulate=rows % 2 == 0)
        actual, expected = (run(e, matmul, operands)[0] for e in (jit, ReferenceExecutor))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", [DType.FP16, DType.FP32])
def test_a_copy_transposes_squares_pairs_and_triples_with_any_edges(jit, dtype):
    rng, orders = np.random.default_rng(0), list(permutations(range(3)))
    for shape in [(2, 8, 16), (2, 19, 35), (2, 3, 9), (3, 17, 8)]:
        values = rng.integers(0, 200, shape).astype(dtype.numpy)
        for order in orders:
            x = values.transpose(order)
            source = tile("l1", 0, *x.shape, dtype=dtype)
            for turn in orders:
                *outer, last = (expected := x.transpose(turn)).shape
                room = tile("l1", SLOT_BYTES, *outer, last + int(rng.integers(2)), dtype=dtype)
                copy = Copy(source.transposed(turn), room.along(-1, range(last)))
                assert_same(run(jit, copy, [(source, x)])[0], expected)
