"""Decides whether fused attention may skip masked keys, from the form of its softmax."""

from collections.abc import Sequence

import numpy as np

from npu.emulator.jit.calls.call import Work
from npu.emulator.jit.calls.vector import layout_of, loop_form, loop_parameters
from npu.emulator.jit.kernels.masking import MaskingForm, masking_kernel
from npu.emulator.jit.llvm.target import Target
from npu.isa import functions
from npu.isa.dtypes import DType
from npu.isa.instructions import Step
from npu.isa.looped.program import Attention
from npu.isa.tile import Tile

# For each function that is monotonic in one operand while the others are fixed, which those can be.
_MONOTONIC = {"add": (0, 1), "sub": (0, 1), "mul": (0, 1), "div": (0,), "select": (1, 2)}


def masking_work(
    cpu: Target, head: Attention, inputs: Sequence[Tile], query_bytes: int, keys: Tile, values: Tile
) -> Work | None:
    """None unless there is a mask, and a key that it hides provably has a weight of zero.

    `inputs` are a job's scores and masks. Its queries are FP32, and `query_bytes` apart.
    """
    first = len(inputs) + len(head.scalars)
    steps = dict(enumerate(head.steps, first))
    found = _softmax_in(steps)
    if found is None or all(mask.shape[-1] == 1 for mask in inputs[1:]):
        return None
    logits, weights = found
    if not (_is_monotonic(steps, logits) and _keeps_zeros(head, steps, weights)):
        return None
    shape = inputs[0].shape
    layouts = tuple(map(layout_of, (*inputs, inputs[0])))
    loop, sizes, strides = loop_form(shape, layouts, head.scalars, head.steps, (len(shape) - 1,))
    kernel = masking_kernel(cpu, MaskingForm(loop, logits, keys.dtype, values.dtype))
    pitches = query_bytes // DType.FP32.size_bytes, keys.strides[0], values.strides[0]
    own = keys.shape[0], values.shape[1], *pitches
    return Work(kernel, (*loop_parameters(sizes, strides, head.scalars), *own))


def _softmax_in(steps: dict[int, Step]) -> tuple[int, int] | None:
    """The numbers of `x` and of exp(x - max(x)) / sum(exp(x - max(x))), if nothing else reduces."""
    numbers = {step: number for number, step in steps.items()}

    def find(function: str, *operands: int, reduces: bool = False) -> int:
        return numbers.get(Step(function, DType.FP32, operands, reduces), -1)

    reductions = [step for step in steps.values() if step.reduces]
    if len(reductions) != 2:
        return None
    (logits,) = reductions[0].operands
    powers = find("exp", find("sub", logits, find("max", logits, reduces=True)))
    weights = find("div", powers, find("add", powers, reduces=True))
    return (logits, weights) if weights >= 0 else None


def _is_monotonic(steps: dict[int, Step], logits: int) -> bool:
    """Whether a logit only rises, or only falls, with its score, which is value 0."""
    dependent, monotonic = {0}, {0}
    for number, step in steps.items():
        if places := [n for n, each in enumerate(step.operands) if each in dependent]:
            dependent.add(number)
            is_allowed = len(places) == 1 and places[0] in _MONOTONIC.get(step.function, ())
            is_plain = step.dtype is DType.FP32 and not step.reduces
            if is_allowed and is_plain and step.operands[places[0]] in monotonic:
                monotonic.add(number)
    return logits in monotonic


def _keeps_zeros(head: Attention, steps: dict[int, Step], weights: int) -> bool:
    """Whether what follows the softmax needs only it, and leaves a weight of 0 or NaN harmless.

    Such is PyTorch's `where(isnan(p), 0, p)`. A row's weights are NaN all together, or none is.
    """
    known = {n: x.value for n, x in enumerate(head.scalars, 1 + len(head.masks))}
    known[weights] = np.array([0, np.nan], np.float32)
    for number, (function, dtype, operands, reduces) in steps.items():
        if not reduces and all(each in known for each in operands):
            with np.errstate(all="ignore"):
                value = functions.apply(function, dtype, [known[each] for each in operands])
            known[number] = value.astype(dtype.in_registers.numpy)
    if (result := known.get(max(steps))) is None:
        return False
    of_zero, of_nan = np.broadcast_to(result, 2)
    return bool(of_zero == 0 and (of_nan == 0 or np.isnan(of_nan)))
