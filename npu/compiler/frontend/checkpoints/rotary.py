"""Rotary position embeddings (RoPE), with linear, Llama 3 and YaRN scaling.

The frequencies are computed in FP32, as transformers does: a position multiplies their rounding.
"""

import math
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from npu.compiler.frontend.checkpoints import config as configs
from npu.compiler.frontend.checkpoints.config import MAX_CONTEXT_LENGTH, Config, Length, Settings
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Node
from npu.errors import ModelError, quoted
from npu.isa.dtypes import Array, DType

_Base = Annotated[float, msgspec.Meta(gt=1, le=1e15)]
_Factor = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
_Weight = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class _Outer(Settings, frozen=True):
    """transformers 5 writes only `rope_parameters`."""

    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: _Base = 10_000.0
    original_max_position_embeddings: Length | None = None


class _Plain(Settings, frozen=True):
    rope_theta: _Base
    original_max_position_embeddings: Length

    def frequencies(self, head_size: int) -> Array:
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
        return 1 / (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)

    @property
    def amplitude(self) -> float:
        return 1.0

    @property
    def extended_length(self) -> int:
        """The context that the scaling provides, where `max_position_embeddings` may not say."""
        return 0


class _Linear(_Plain, frozen=True):
    factor: _Factor

    def frequencies(self, head_size: int) -> Array:
        return super().frequencies(head_size) / self.factor


class _Llama3(_Plain, frozen=True):
    factor: _Factor
    low_freq_factor: _Factor
    high_freq_factor: _Factor

    def __post_init__(self) -> None:
        if self.high_freq_factor < self.low_freq_factor + 1e-6:
            raise ValueError("high_freq_factor must be above low_freq_factor")

    def frequencies(self, head_size: int) -> Array:
        own = super().frequencies(head_size)
        turns = self.original_max_position_embeddings / (2 * math.pi / own)
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return _blended(own, self.factor, kept)


class _Yarn(_Plain, frozen=True):
    factor: _Factor
    attention_factor: _Factor | None = None
    beta_fast: _Factor | None = None
    beta_slow: _Factor | None = None
    mscale: _Weight | None = None
    mscale_all_dim: _Weight | None = None
    truncate: bool = True
    finetuned: bool = False  # The authors' code reads it only for dynamic YaRN.

    def frequencies(self, head_size: int) -> Array:
        def pair_that_turns(times: float) -> float:
            period = self.original_max_position_embeddings / (2 * math.pi * times)
            return head_size / 2 * math.log(period, self.rope_theta)

        first, last = pair_that_turns(self.beta_fast or 32), pair_that_turns(self.beta_slow or 1)
        if self.truncate:
            first, last = float(math.floor(first)), float(math.ceil(last))
        first, last = max(first, 0), min(last, head_size - 1)
        ramp = (np.arange(head_size // 2, dtype=np.float32) - first) / (last - first or 0.001)
        return _blended(super().frequencies(head_size), self.factor, 1 - ramp)

    @property
    def amplitude(self) -> float:
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    @property
    def extended_length(self) -> int:
        return min(int(self.original_max_position_embeddings * self.factor), MAX_CONTEXT_LENGTH)


_SCALINGS: dict[str, type[_Plain]] = {
    "default": _Plain,
    "linear": _Linear,
    "llama3": _Llama3,
    "yarn": _Yarn,
}


def _blended(frequencies: Array, factor: float, kept: Array) -> Array:
    """Each is as it was where `kept` is 1 or more, and slower by `factor` where it is 0 or less."""
    kept = kept.clip(0, 1)
    return np.asarray((1 - kept) * frequencies / factor + kept * frequencies)


def _scaling(config: Config, context_length: int) -> _Plain:
    outer = configs.settings_of(config, _Outer)
    name = "rope_scaling" if outer.rope_scaling else "rope_parameters"
    given = dict(outer.rope_scaling or outer.rope_parameters or {})
    configs.require_neutral(given, {"partial_rotary_factor": 1})
    chosen = given.get("rope_type", given.get("type", "default"))
    kind = _SCALINGS[configs.choice(f"{name}: rope_type", chosen, _SCALINGS)]
    known = {"rope_type", "type", "partial_rotary_factor", *kind.__struct_fields__}
    if unknown := given.keys() - known:
        raise ModelError(f"config.json: {name}: {quoted(min(unknown))} is not supported")
    given.setdefault("rope_theta", outer.rope_theta)
    original = "original_max_position_embeddings"
    given[original] = outer.original_max_position_embeddings or given.get(original, context_length)
    return configs.settings_of(given, kind, name)


class Rotary(NamedTuple):
    """The cosines and sines of a step's positions, which all its layers share."""

    cosines: Node
    sines: Node
    context_length: int

    @classmethod
    def of(cls, config: Config, positions: Node, head_size: int, context_length: int) -> "Rotary":
        if head_size % 2:
            raise configs.unsupported("head_dim", head_size, "rotary embeddings need an even one")
        b, scaling = Builder("rotary_emb"), _scaling(config, context_length)
        places = b.cast(b.reshape(positions, (*positions.shape, 1, 1, 1)), DType.FP32)
        angles = b.mul(places, b.constant(scaling.frequencies(head_size), DType.FP32))
        signed = b.constant([[-scaling.amplitude], [scaling.amplitude]], DType.FP32)
        cosines = b.mul(b.apply("cos", angles), scaling.amplitude)
        sines = b.mul(b.apply("sin", angles), signed)
        return cls(cosines, sines, max(context_length, scaling.extended_length))

    def rotate(self, b: Builder, x: Node) -> Node:
        """`x` is (sequences, tokens, heads, head size). A view swaps its halves: one kernel."""
        halves = b.reshape(x, (*x.shape[:3], 2, x.shape[3] // 2))
        turned = b.add(b.mul(halves, self.cosines), b.mul(b.reverse(halves, 3), self.sines))
        return b.reshape(turned, x.shape)
