"""The JIT's native kernels for sliding windows and transposes, against the interpreter."""

from dataclasses import replace

import numpy as np
import pytest

from npu.emulator.jit.llvm.target import host_target
from npu.emulator.jit.rewrites.copy_propagation import without_copies
from npu.emulator.jit.rewrites.gemm_merging import with_whole_lines
from npu.emulator.jit.table import encode
from npu.emulator.reference import ReferenceExecutor
from npu.isa.dtypes import DType
from npu.isa.instructions import Copy, Matmul, Scalar, Step, Vector
from npu.isa.program import Phase
from npu.isa.status import StatusWord
from tests.emulator.test_kernels import SLOT_BYTES, run
from tests.support.onnx_models import normal
from tests.support.programs import elements, new_memory, on_npcs, program, tile

pytestmark = pytest.mark.usefixtures("preloaded")


def kernels_of(instruction):
    table = encode(program(on_npcs([instruction])), host_target())
    return {kernel.name.split("_")[0] for kernel in table.kernels}


def windows(image, height, width, step=1, gap=1):
    (lines, pixels, channels), (line, pixel, _) = image.shape, image.strides
    places = (lines - height + 1, (pixels - (width - 1) * gap - 1) // step + 1)
    strides = (line, pixel * step, line, pixel * gap, 1)
    return image.viewed((*places, height, width, channels), strides)


def convolution(pixels, height, accumulate):
    image = tile("l1", 0, 8 + height - 1, pixels + 2, 32, dtype=DType.FP16)
    right = tile("l1", SLOT_BYTES, 1, 2, height * 3 * 32, 32, dtype=DType.FP16)
    sums = tile("im", 0, 1, 8 * pixels + 1, 64)  # Its last row must stay as it is.
    target = sums.along(1, range(8 * pixels))
    matmul = Matmul(windows(image, height, 3), right, target, accumulate, approximate=True)
    return matmul, {each: normal(*each.shape, seed=pixels) for each in (image, right, sums)}


def sums_of(executor, matmul, operands):
    memory = new_memory()
    for place, values in operands.items():
        elements(memory, place)[...] = values
    executor(program(on_npcs([matmul]))).run(memory, StatusWord())
    return elements(memory, [*operands][-1])


@pytest.mark.parametrize("height", [1, 3])
def test_winograd_s_method_agrees_wherever_a_line_ends(jit, height):
    for pixels in (8, 13, 14, 15):
        matmul, operands = convolution(pixels, height, accumulate=pixels % 2 == 0)
        assert "transform" in kernels_of(matmul)
        actual, expected = (sums_of(e, matmul, operands) for e in (jit, ReferenceExecutor))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_winograd_s_method_needs_the_compiler_s_permission():
    matmul, _ = convolution(14, 3, accumulate=False)
    assert "transform" not in kernels_of(replace(matmul, approximate=False))


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_pixel_that_is_not_finite_reaches_only_its_own_windows(jit, value):
    for pixel in (0, 1, 2, 3, 15):
        matmul, operands = convolution(14, 3, accumulate=True)
        next(iter(operands.values()))[4, pixel, 31] = value
        actual, expected = (sums_of(e, matmul, operands) for e in (jit, ReferenceExecutor))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("disturbed", [False, True])
def test_the_taps_of_a_line_are_joined_unless_the_image_changes_between_them(disturbed, jit):
    image, local = (tile(space, 0, 8, 16, 32, dtype=DType.FP16) for space in ("llb", "l1"))
    right, sums = tile("weights", 0, 1, 1, 96, 32, dtype=DType.FP16), tile("im", 0, 1, 112, 32)
    staged, part = (tile(space, 1 << 16, 1, 1, 32, 32, dtype=DType.FP16) for space in ("llb", "l1"))
    phases = []
    for tap in range(3):
        loads = [Copy(right.along(2, range(32 * tap, 32 * tap + 32)), staged)]
        if disturbed and tap == 2:
            loads.append(
                Copy(image.at(right.space, 0).part([range(1)] * 3), image.part([range(1)] * 3))
            )
        left = windows(local, 1, 3).along(3, range(tap, tap + 1))
        matmul = Matmul(left, part, sums, tap > 0, approximate=True)
        job = [Copy(image, local), Copy(staged, part), matmul]
        phases += [Phase(dma_in=tuple(loads)), on_npcs(job)]
    made, results = program(*phases), []
    left = with_whole_lines(without_copies(made))
    assert sum(isinstance(each.instruction, Matmul) for each in left) == (3 if disturbed else 1)
    for executor in (jit, ReferenceExecutor):
        memory = new_memory()
        elements(memory, image)[...] = normal(*image.shape)
        elements(memory, right)[...] = normal(*right.shape, seed=1)
        executor(made).run(memory, StatusWord())
        results.append(elements(memory, sums))
    np.testing.assert_allclose(*results, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("pixels", "channels", "size", "step", "gap"),
    [(11, 19, 3, 1, 1), (17, 32, 3, 2, 1), (9, 16, 2, 1, 2), (9, 40, 5, 1, 1), (9, 16, 2, 3, 1)],
)
def test_a_depthwise_convolution_agrees(jit, pixels, channels, size, step, gap):
    image = tile("l1", 0, size + 1, pixels, channels, dtype=DType.FP16)
    view = windows(image, size, size, step, gap)
    taps = tile("l1", SLOT_BYTES, 1, 1, size, size, channels, dtype=DType.FP16)
    residual = tile("l1", 2 * SLOT_BYTES, *view.shape[:2], 1, 1, channels)
    steps = (
        Step("mul", DType.FP32, (0, 1)),
        Step("add", DType.FP32, (4,), reduces=True),
        Step("add", DType.FP32, (5, 2)),
        Step("max", DType.FP32, (6, 3)),
    )
    target, zero = residual.at(image.space, 3 * SLOT_BYTES), Scalar(DType.FP32, 0)
    vector = Vector(view.shape, (view, taps, residual), (zero,), steps, (2, 3), target)
    assert kernels_of(vector) == {"window"}
    operands = [(each, normal(*each.shape)) for each in (image, taps, residual)]
    actual, expected = (run(e, vector, operands)[0] for e in (jit, ReferenceExecutor))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [DType.UINT8, DType.FP16, DType.FP32, DType.INT64])
def test_a_transpose_agrees_whether_or_not_its_squares_fit(jit, dtype):
    for order in ((1, 0, 2), (2, 1, 0), (0, 2, 1)):
        source = tile("l1", 0, 8, 21, 11, dtype=dtype).transposed(order)
        copy = Copy(source, tile("l1", SLOT_BYTES, *source.shape, dtype=dtype))
        assert ("transpose" in kernels_of(copy)) == (order[-1] != 2)
        values = np.random.default_rng(0).integers(256, size=source.shape)
        np.testing.assert_array_equal(run(jit, copy, [(source, values)])[0], values)


@pytest.mark.parametrize("length", [3, 16, 37])
def test_a_softmax_keeps_its_exponentials_between_passes(jit, length):
    x = tile("l1", 0, 5, length)
    steps = (
        Step("neg", DType.FP32, (0,)),
        Step("max", DType.FP32, (1,), reduces=True),
        Step("sub", DType.FP32, (1, 2)),
        Step("exp", DType.FP32, (3,)),
        Step("add", DType.FP32, (4,), reduces=True),
        Step("div", DType.FP32, (4, 5)),
        Step("add", DType.FP32, (6, 1)),
    )
    vector = Vector(x.shape, (x,), (), steps, (1,), x.at(x.space, SLOT_BYTES))
    operands = [(x, normal(5, length))]
    actual, expected = (run(e, vector, operands)[0] for e in (jit, ReferenceExecutor))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)
