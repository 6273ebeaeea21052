"""Narrow weights: the MME widens codes of 2 to 16 bits to (level(code) - zero) * scale.

A *word* of an encoded panel is one block of the depth for all the panel's columns, as bytes:

    codes    (lines, PANEL) lanes. Codes below 8 bits, or for quantised rows, share lanes of 32
    scales   (PANEL,), unless all are one
    zeros    (PANEL,), unless all are the same

The real card has no such operands.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import cache

import numpy as np

from npu.isa import functions
from npu.isa.dtypes import Array, DType

PANEL = 32  # The MME gives this many columns at a time.
BLOCK_DEPTHS = (16, 32, 64, 128)
CONSTANT_ZEROS = range(-256, 256)
ROW_STEPS = 127  # A quantised row's largest magnitude in a block.
# FP16's exponent is biased by so much more than E4M3's.
E4M3_FACTOR = 2.0**8

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_BNB_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


class CodeType(StrEnum):
    UINT2 = "uint2"
    UINT4 = "uint4"
    INT8 = "int8"
    E2M1 = "e2m1"
    BNB_FP4 = "bnb_fp4"  # bitsandbytes' FP4.
    NF4 = "nf4"
    E4M3 = "e4m3"  # It has no NaN: those two codes are 480 and -480.
    E5M2 = "e5m2"
    BF16 = "bf16"

    @property
    def bits(self) -> int:
        return {"uint2": 2, "int8": 8, "e4m3": 8, "e5m2": 8, "bf16": 16}.get(self, 4)

    @property
    def is_small_integer(self) -> bool:
        return self in (CodeType.UINT2, CodeType.UINT4)

    @property
    def carrier(self) -> DType:
        """The type that holds one code."""
        return DType.UINT16 if self.bits > 8 else DType.UINT8


@cache
def levels_of(codes: CodeType) -> Array:
    """The FP32 value of each code."""
    every = np.arange(1 << codes.bits).astype(codes.carrier.numpy)
    levels: Array = every
    match codes:
        case CodeType.INT8:
            levels = every.view(np.int8)
        case CodeType.E2M1 | CodeType.BNB_FP4:
            positive = np.array(_E2M1 if codes is CodeType.E2M1 else _BNB_FP4)
            levels = np.concatenate([positive, -positive])
        case CodeType.NF4:
            levels = np.array(_NF4)
        case CodeType.E4M3:
            halves = (every.view(np.int8).astype(np.int16) << 7) & ~0x4000
            levels = halves.view(np.float16) * E4M3_FACTOR
        case CodeType.E5M2:
            levels = (every.astype(np.uint16) << 8).view(np.float16)
        case CodeType.BF16:
            levels = (every.astype(np.uint32) << 16).view(np.float32)
    return levels.astype(np.float32)


@dataclass(frozen=True)
class Encoding:
    """The form of an encoded word. `zero` is every column's zero point if there are no `zeros`.

    With `quantises_rows`, the MME first rounds the left operand too: see `quantised_rows`.
    """

    codes: CodeType
    depth: int
    scales: DType | None = None
    zeros: DType | None = None
    zero: int = 0
    quantises_rows: bool = False

    @property
    def is_valid(self) -> bool:
        return (
            self.depth in BLOCK_DEPTHS
            and self.scales in (None, DType.FP16, DType.FP32)
            and self.zeros in (None, DType.INT8, DType.FP16, DType.FP32)
            and self.zero in (range(1) if self.zeros else CONSTANT_ZEROS)
            and (self.can_quantise_rows or not self.quantises_rows)
        )

    @property
    def can_quantise_rows(self) -> bool:
        return self.codes.is_small_integer or (self.codes is CodeType.INT8 and not self._has_zero)

    @property
    def lane(self) -> DType:
        return DType.UINT32 if self.codes.bits < 8 or self.quantises_rows else self.codes.carrier

    @property
    def shifts(self) -> tuple[int, ...]:
        """Where each depth of a line is in its lane. One mask and shift gives a quad of bytes."""
        if self.lane is not DType.UINT32:
            return (0,)
        return tuple(low + byte for low in range(0, 8, self.codes.bits) for byte in range(0, 32, 8))

    @property
    def scales_at(self) -> int:
        return PANEL * self.depth * self.codes.bits // 8

    @property
    def zeros_at(self) -> int:
        return self.scales_at + (PANEL * self.scales.size_bytes if self.scales else 0)

    @property
    def word_bytes(self) -> int:
        return self.zeros_at + (PANEL * self.zeros.size_bytes if self.zeros else 0)

    @property
    def byte_columns(self) -> Array:
        """The column that each byte of a word belongs to."""
        lines = [self.lane] * (self.depth // len(self.shifts))
        types = filter(None, (*lines, self.scales, self.zeros))
        return np.concatenate([np.arange(PANEL).repeat(each.size_bytes) for each in types])

    def __repr__(self) -> str:
        parts = [f"{self.codes.name} by {self.depth}"]
        parts += [f"less {self.zeros.name if self.zeros else self.zero}"] * self._has_zero
        parts += [f"times {self.scales.name}"] if self.scales else []
        return " ".join(parts + ["with INT8 rows"] * self.quantises_rows)

    @property
    def _has_zero(self) -> bool:
        return bool(self.zeros or self.zero)

    def packed(self, codes: Array, scales: Array | None, zeros: Array | None) -> Array:
        """Words, from codes that are (..., depth, PANEL) and parameters that are (..., PANEL)."""
        outer, shifts = codes.shape[:-2], self.shifts
        if len(shifts) > 1:
            quads = codes.reshape(*outer, -1, len(shifts) // 4, 4, PANEL)
            octets = quads[..., 0, :, :].copy()
            for number in range(1, quads.shape[-3]):
                octets |= quads[..., number, :, :] << number * self.codes.bits
            codes = octets.swapaxes(-1, -2)
        parts = [codes.reshape(*outer, -1)]
        for given, dtype in ((scales, self.scales), (zeros, self.zeros)):
            if given is not None and dtype:
                parts.append(given.astype(dtype.numpy))
        return np.concatenate([np.ascontiguousarray(x).view(np.uint8) for x in parts], -1)

    def widened(self, words: Array) -> Array:
        """The weights that these words stand for: (..., word_bytes) -> (..., depth, PANEL)."""

        def field(start: int, stop: int, dtype: DType) -> Array:
            data = np.ascontiguousarray(words[..., start:stop]).view(dtype.numpy)
            return data.reshape(*words.shape[:-1], -1, PANEL)

        kind = self.codes
        lanes = field(0, self.scales_at, self.lane)[..., None, :]
        codes = (lanes >> np.array(self.shifts, lanes.dtype)[:, None]) & ((1 << kind.bits) - 1)
        values = levels_of(kind)[codes.reshape(*words.shape[:-1], self.depth, PANEL)]
        values -= field(self.zeros_at, self.word_bytes, self.zeros) if self.zeros else self.zero
        if self.scales:
            values *= field(self.scales_at, self.zeros_at, self.scales)
        return np.asarray(values)


def quantised_rows(blocks: Array) -> Array:
    """Each FP32 block, on the last axis, rounded to INT8 with a scale of its own, and scaled back.

    A block that is not finite becomes NaN.
    """
    steps = np.abs(blocks).max(-1, keepdims=True) / np.float32(ROW_STEPS)
    return np.asarray(functions.apply("cast", DType.INT8, [np.rint(blocks / steps)]) * steps)
