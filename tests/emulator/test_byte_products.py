"""The MME on 8-bit operands: every executor against plain integer arithmetic."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest

from npu.emulator.jit.executor import JitExecutor
from npu.emulator.jit.llvm.target import Target, host_target
from npu.emulator.reference import ReferenceExecutor
from npu.errors import ProgramError
from npu.isa.dtypes import DType
from npu.isa.instructions import BYTE_TYPES, Matmul
from npu.isa.verification.verifier import verify
from tests.emulator.conftest import AVX2, TARGETS
from tests.emulator.test_kernels import SLOT_BYTES, run
from tests.support.programs import on_npcs, program, tile

pytestmark = pytest.mark.usefixtures("preloaded")

# Each multiplies bytes in a way of its own. AVX alone has no instruction for pairs at its width.
OTHER_TARGETS = {
    "avx": Target("sandybridge", AVX2 - {"avx2", "fma", "f16c"}),
    "avxvnni": Target("x86-64-v3", AVX2 | {"avxvnni"}),
    "avx512": Target("x86-64-v4", AVX2 | {f"avx512{part}" for part in ("f", "bw", "dq", "vl")}),
    "neon": Target("generic", frozenset({"fp-armv8", "neon"})),
}
EXECUTORS = {"reference": ReferenceExecutor} | {
    name: partial(JitExecutor, target=target)
    for name, target in (TARGETS | OTHER_TARGETS).items()
    if target.features <= host_target().features
}


def byte_matmul(types, rows, depth, lead=0, accumulate=False):
    left = tile("l1", 0, 2, rows, depth, dtype=types[0])
    right = tile("l1", SLOT_BYTES, 2, 2, -(-(lead + depth) // 4), 128, dtype=types[1])
    return Matmul(left, right, tile("im", 0, 2, rows, 64, dtype=DType.INT32), accumulate, "", lead)


def noise(rng, place):
    """Mostly the extremes, where an instruction that saturates goes wrong."""
    limits = np.iinfo(place.dtype.numpy)
    spread = rng.integers(2 * limits.min - limits.max, 2 * limits.max - limits.min, place.shape)
    return spread.clip(limits.min, limits.max)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("types", list(product(BYTE_TYPES, repeat=2)), ids="-".join)
def test_sums_are_exact_wherever_the_depth_starts_and_ends(executor, types):
    rng = np.random.default_rng(0)
    for rows, depth in zip(
        (*range(1, 10), 17, 50), (64, 1, 2, 3, 37, 6, 7, 8, 300, 5, 2), strict=True
    ):
        matmul = byte_matmul(types, rows, depth, (rows - 1) % 4, accumulate=rows % 3 == 0)
        places = (matmul.left, matmul.right, matmul.target)
        left, right, earlier = arrays = [noise(rng, each) for each in places]
        actual, _ = run(EXECUTORS[executor], matmul, zip(places, arrays, strict=True))
        expected = earlier * matmul.accumulate
        for k in range(depth):
            quad, place = divmod(matmul.lead + k, 4)
            expected += left[:, :, k, None] * right[:, :, quad, place::4].reshape(2, 1, 64)
        np.testing.assert_array_equal(actual, expected.astype(np.int32), strict=True)


GOOD = byte_matmul(BYTE_TYPES, 3, 6, lead=2)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"lead": 3}, "shapes differ"),
        ({"lead": -1}, "wrong lead"),
        ({"lead": 4}, "wrong lead"),
        ({"left": GOOD.left._replace(dtype=DType.FP16)}, "wrong type"),
        ({"left": tile("l1", 0, 4, 9, dtype=DType.INT8)}, "part rows and part depth"),
        ({"right": tile("l1", SLOT_BYTES, 2, 2, 2, 32, dtype=DType.INT8)}, "broken panel"),
        ({"target": GOOD.target._replace(dtype=DType.FP32)}, "writes INT32 to IM"),
    ],
)
def test_the_verifier_refuses_a_malformed_product_of_bytes(change, problem):
    verify(program(on_npcs([GOOD])))
    with pytest.raises(ProgramError, match=problem):
        verify(program(on_npcs([replace(GOOD, **change)])))
