"""What one instruction costs on the card. The timing model and the scheduler both ask here.

Costs are in cycles, set-up included, for an instruction that has the memories to itself.
docs/models/estimates.md gives the source of every constant.
"""

import math
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from functools import lru_cache

from npu.hardware.spec import CardSpec
from npu.isa.dtypes import DType
from npu.isa.encodings import Encoding
from npu.isa.instructions import (
    PANEL,
    Copy,
    Gather,
    Matmul,
    Scatter,
    Step,
    Vector,
    varies_along_row,
)
from npu.isa.tile import Space, Tile

Move = Copy | Gather | Scatter

INT8_SPEEDUP = 2
# The VME has a unit for these. It works out the other hard functions as a series around them.
SPECIAL_FUNCTIONS = frozenset({"exp", "div", "rem", "sqrt"})
SERIES_FUNCTIONS = frozenset(
    {"pow", "log", "log1p", "expm1", "logaddexp", "erf"}
    | {f"{a}{name}{h}" for name in ("sin", "cos", "tan") for a in ("", "a") for h in ("", "h")}
)
SERIES_SPECIAL_PASSES = 2
SERIES_PLAIN_PASSES = 7
_FP16_BYTES = DType.FP16.size_bytes


class Engine(StrEnum):
    MME = "mme"
    VME = "vme"
    MTE = "mte"
    DMA_IN = "dma_in"
    DMA_OUT = "dma_out"


def product_cycles(
    spec: CardSpec,
    batch: int,
    rows: int,
    depth: int,
    panels: int,
    left: DType,
    right: DType,
    encoding: Encoding | None = None,
) -> int:
    """A GEMM's cycles. In each, the MME takes one row through one padded block of weights.

    Encoded weights are assumed to widen as they are read, and to multiply as 16-bit ones do.
    """
    block_depth = max(spec.mme_macs_per_cycle // PANEL, 1)
    if left.size_bytes == right.size_bytes == 1 or (encoding and encoding.quantises_rows):
        passes = -(-depth // (block_depth * INT8_SPEEDUP))
    else:  # Wider operands are multiplied 16 bits by 16 bits.
        passes = -(-depth // block_depth) * _halves(left) * _halves(right)
    read_bytes = batch * (
        depth * rows * left.size_bytes + panels * panel_bytes(depth, right, encoding)
    )
    reading = -(-read_bytes // spec.l1_bytes_per_cycle)
    return spec.mme_setup_cycles + max(batch * rows * panels * passes, reading)


def panel_bytes(depth: int, right: DType, encoding: Encoding | None) -> int:
    if encoding:
        return -(-depth // encoding.depth) * encoding.word_bytes
    return depth * PANEL * right.size_bytes


def matmul_cycles(matmul: Matmul, spec: CardSpec) -> int:
    batch, rows, columns = matmul.target.shape
    types = matmul.left.dtype, matmul.right.dtype, matmul.encoding
    return product_cycles(spec, batch, rows, matmul.depth, columns // PANEL, *types)


def vector_cycles(vector: Vector, spec: CardSpec) -> int:
    """Each step is a pass over the elements or, if it is the same throughout a row, the rows."""
    shape, axes = vector.shape, vector.row_axes
    elements = math.prod(shape)
    rows = elements // max(math.prod([shape[axis] for axis in axes]), 1)
    halves, l1_bytes = _halves(vector.target.dtype), vector.target.size_bytes
    leaves = []
    for tile in vector.inputs:
        size = tile.size
        leaves.append(not axes or any(tile.shape[axis] > 1 for axis in axes))
        if tile.space is Space.L1:
            l1_bytes += size * tile.dtype.size_bytes
            if size == elements:
                halves = max(halves, _halves(tile.dtype))
    cycles = passes = 0
    for (whole, special), count in _passes(vector.steps, tuple(leaves), len(vector.scalars)):
        lanes = spec.vme_special_lanes if special else spec.vme_lanes
        cycles += count * -(-(elements if whole else rows) * halves // lanes)
        passes += count
    return passes * spec.vme_setup_cycles + max(cycles, -(-l1_bytes // spec.l1_bytes_per_cycle))


def vector_rates(
    vector: Vector, spec: CardSpec, first: Sequence[Tile] = ()
) -> tuple[int, float, float]:
    """`vector_cycles` for any lengths: those of set-up, of each element and of each row.

    The inputs follow `first`.
    """
    shape, axes, inputs = vector.shape, vector.row_axes, (*first, *vector.inputs)
    whole = [x for x in inputs if x.space is Space.L1 and x.shape == shape]
    halves = max(_halves(tile.dtype) for tile in (vector.target, *whole))
    leaves = tuple(not axes or any(tile.shape[axis] != 1 for axis in axes) for tile in inputs)
    rates, passes = {True: 0.0, False: 0.0}, 0
    for (is_whole, special), count in _passes(vector.steps, leaves, len(vector.scalars)):
        rates[is_whole] += count * halves / (spec.vme_special_lanes if special else spec.vme_lanes)
        passes += count
    return passes * spec.vme_setup_cycles, rates[True], rates[False]


def moved_bytes(move: Move) -> int:
    return (move.updates if isinstance(move, Scatter) else move.target).size_bytes


def lookup_cycles(move: Move) -> int:
    """A gather or scatter takes a cycle to turn each index into an address."""
    return 0 if isinstance(move, Copy) else move.indices.size


def mte_cycles(size_bytes: float, spec: CardSpec, sharers: int = 1) -> float:
    """A copy to or from LLB that so many NPCs make at once. For a broadcast that is one."""
    rate = min(spec.mte_bytes_per_cycle, spec.llb_bytes_per_cycle / sharers)
    return spec.mte_setup_cycles + size_bytes / rate


def dma_cycles(size_bytes: float, spec: CardSpec) -> float:
    rate = min(spec.ddr_bytes_per_cycle, spec.llb_bytes_per_cycle)
    return spec.dma_setup_cycles + size_bytes / rate


def _halves(dtype: DType) -> int:
    return max(dtype.size_bytes // _FP16_BYTES, 1)


@lru_cache(maxsize=1024)
def _passes(
    steps: tuple[Step, ...], inputs_vary: tuple[bool, ...], scalars: int
) -> tuple[tuple[tuple[bool, bool], int], ...]:
    """How many passes there are of each kind: (over every element, on the special unit)."""
    first = len(inputs_vary) + scalars
    varies = varies_along_row(inputs_vary + (False,) * scalars, steps)
    uses = Counter(operand for step in steps for operand in step.operands)
    passes: Counter[tuple[bool, bool]] = Counter()

    def is_lone_product(value: int) -> bool:
        if value < first or uses[value] > 1:
            return False
        return steps[value - first].function == "mul" and not steps[value - first].reduces

    for step in steps:
        whole = any(varies[each] for each in step.operands)
        if step.function in SERIES_FUNCTIONS:
            passes[whole, True] += SERIES_SPECIAL_PASSES
            passes[whole, False] += SERIES_PLAIN_PASSES
        elif step.function in SPECIAL_FUNCTIONS:
            passes[whole, True] += 1
        elif step.function != "add" or not any(
            is_lone_product(each) and varies[each] == whole for each in step.operands
        ):  # A lane multiplies and adds at once.
            passes[whole, False] += 1
    return tuple(passes.items()) or (((True, False), 1),)
