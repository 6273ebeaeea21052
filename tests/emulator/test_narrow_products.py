"""The MME on encoded weights: every executor against the definition of each encoding."""

from dataclasses import replace

import numpy as np
import pytest

from npu.emulator.jit.kernels.narrow_rows import FEW_ROWS
from npu.errors import ProgramError
from npu.isa.dtypes import DType
from npu.isa.encodings import PANEL, CodeType, Encoding, levels_of
from npu.isa.instructions import Matmul
from npu.isa.verification.verifier import verify
from tests.emulator.test_byte_products import EXECUTORS
from tests.emulator.test_kernels import SLOT_BYTES, run
from tests.support.programs import on_npcs, program, tile

pytestmark = pytest.mark.usefixtures("preloaded")

ENCODINGS = [
    Encoding(CodeType.UINT4, 32, DType.FP32, zero=8),
    Encoding(CodeType.UINT4, 64, DType.FP16, DType.INT8, quantises_rows=True),
    Encoding(CodeType.INT8, 32, DType.FP16, quantises_rows=True),
    Encoding(CodeType.NF4, 64, DType.FP32),
    Encoding(CodeType.INT8, 128, DType.FP16, DType.INT8),
    Encoding(CodeType.E4M3, 16, DType.FP32),
    Encoding(CodeType.UINT2, 16, DType.FP16, DType.FP32),
    Encoding(CodeType.UINT2, 16, DType.FP32, zero=2, quantises_rows=True),
    Encoding(CodeType.E5M2, 32),
    Encoding(CodeType.BF16, 16),
]
# Each kernel takes a while to compile, so the older CPUs get only the forms that differ by CPU.
CASES = [
    pytest.param(executor, encoding, id=f"{executor}-{encoding}", marks=marks)
    for executor in EXECUTORS
    for number, encoding in enumerate(ENCODINGS)
    for is_quick in [
        executor in ("reference", "host") or (executor == "sse2" and number in (1, 2, 3))
    ]
    for marks in [() if is_quick else pytest.mark.large]
]


def encoded_matmul(encoding, rows, depth, lead=0, accumulate=False):
    shape = (1, 2, -(-(lead + depth) // encoding.depth), encoding.word_bytes)
    operands = tile("l1", 0, rows, depth), tile("l1", SLOT_BYTES, *shape, dtype=DType.UINT8)
    return Matmul(*operands, tile("im", 0, 1, rows, 64), accumulate, "", lead, encoding=encoding)


def random_weights(rng, matmul):
    """Its right operand, and the matrix that it stands for."""
    encoding, outer = matmul.encoding, matmul.right.shape[:3]
    levels = levels_of(encoding.codes)
    codes = rng.choice(np.flatnonzero(abs(levels) < 500), (*outer, encoding.depth, PANEL))
    scales = rng.integers(1, 9, (*outer, PANEL)) / 8 if encoding.scales else np.ones(PANEL)
    zeros = rng.integers(0, 4, (*outer, PANEL)) if encoding.zeros else np.full(PANEL, encoding.zero)
    weights = (levels[codes] - zeros[..., None, :]) * scales[..., None, :]
    matrix = weights[0].transpose(1, 2, 0, 3).reshape(-1, 64)[matmul.lead :][: matmul.depth]
    return encoding.packed(codes.astype(encoding.codes.carrier.numpy), scales, zeros), matrix


def quantised(x, lead, depth):
    blocks = np.split(x, range(depth - lead, x.shape[1], depth), 1)
    steps = [abs(each).max(1, keepdims=True) / np.float32(127) for each in blocks]
    return np.hstack([np.rint(a / step) * step for a, step in zip(blocks, steps, strict=True)])


def result(executor, matmul, *arrays):
    places = (matmul.left, matmul.right, matmul.target)
    return run(EXECUTORS[executor], matmul, zip(places, arrays, strict=True))[0][0]


@pytest.mark.parametrize(("executor", "encoding"), CASES)
def test_sums_are_right_wherever_the_depth_starts_and_ends(executor, encoding):
    rng = np.random.default_rng(0)
    heights = (1, 2, 3, 4, 7, FEW_ROWS, FEW_ROWS + 1, 30)
    for rows, depth in zip(heights, (128, 1, 37, 200, 64, 130, 129, 5), strict=True):
        matmul = encoded_matmul(encoding, rows, depth, (rows - 1) % 11, accumulate=rows % 3 == 0)
        right, weights = random_weights(rng, matmul)
        x, earlier = (rng.standard_normal(s, np.float32) for s in ((rows, depth), (1, rows, 64)))
        actual = result(executor, matmul, x, right, earlier)
        x = quantised(x, matmul.lead, encoding.depth) if encoding.quantises_rows else x
        expected = x @ weights + earlier[0] * matmul.accumulate
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * abs(expected).max())


@pytest.mark.parametrize("encoding", ENCODINGS[:3], ids=str)
@pytest.mark.parametrize("value", [np.inf, np.nan, 1e37, 0, 1e-42])
def test_extreme_rows_give_what_the_reference_does(encoding, value):
    matmul, rng = encoded_matmul(encoding, 2, 128), np.random.default_rng(0)
    x = rng.standard_normal((2, 128), np.float32)
    x[0, :64], x[0, 3] = 0, value
    arrays = x, random_weights(rng, matmul)[0], np.zeros((1, 2, 64))
    actual, expected = (result(each, matmul, *arrays) for each in ("host", "reference"))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-3)


GOOD = encoded_matmul(ENCODINGS[0], 3, 40)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"encoding": replace(ENCODINGS[0], depth=0)}, "a wrong type"),
        ({"encoding": replace(ENCODINGS[0], scales=DType.INT32)}, "a wrong type"),
        ({"encoding": replace(ENCODINGS[3], quantises_rows=True)}, "a wrong type"),
        ({"encoding": replace(ENCODINGS[0], zeros=DType.FP32, zero=0)}, "a broken panel"),
        ({"left": GOOD.left._replace(dtype=DType.INT8)}, "a wrong type"),
        ({"lead": 32}, "a wrong lead"),
        ({"lead": 25}, "the shapes differ"),
    ],
)
def test_the_verifier_rejects(change, problem):
    verify(program(on_npcs([GOOD])))
    with pytest.raises(ProgramError, match=problem):
        verify(program(on_npcs([replace(GOOD, **change)])))
