"""The primitives that the host executes between programs: control flow and data-dependent shapes.

There are no subgraphs. The nodes of a branch's arm or a loop's body are operands of their `Branch`
or `Loop` like any others, so every pass works on them, and weights are shared.
`npu.compiler.partition` recovers the nesting.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from npu.compiler.ir.primitives import Type, require
from npu.isa import dims
from npu.isa.dims import Dims
from npu.isa.dtypes import DType

_T = TypeVar("_T")

_NO_TENSOR = Type(DType.BOOL, (0,))
_BOOL_SCALAR, _INT_SCALAR = Type(DType.BOOL, ()), Type(DType.INT64, ())


@dataclass(frozen=True)
class Measure:
    """Gives each of `symbols` the value of one element of a list of integers."""

    symbols: tuple[str, ...]

    def infer(self, x: Type) -> Type:
        require(x == Type(DType.INT64, (len(self.symbols),)), "cannot take lengths from {}", x)
        return _NO_TENSOR


@dataclass(frozen=True)
class Parameter:
    """An argument of a loop's body. `symbols` are the lengths that may change between trips."""

    name: str
    dtype: DType
    shape: Dims
    symbols: tuple[str, ...] = ()

    def infer(self) -> Type:
        return _defining(self.dtype, self.shape, self.symbols)


@dataclass(frozen=True)
class Result:
    """One output of a branch or a loop. `symbols` are the lengths known only after it has run."""

    position: int
    dtype: DType
    shape: Dims
    symbols: tuple[str, ...] = ()

    def infer(self, source: Type) -> Type:
        return _defining(self.dtype, self.shape, self.symbols)


@dataclass(frozen=True)
class Refusal:
    """A trap: a run that takes the arm which has it fails with `reason`."""

    reason: str
    dtype: DType
    shape: Dims

    def infer(self) -> Type:
        return Type(self.dtype, self.shape)


@dataclass(frozen=True)
class Draw:
    """The seed of a random tensor, which the host draws anew for each run."""

    name: str

    def infer(self) -> Type:
        return Type(DType.UINT64, ())


class BranchParts(NamedTuple, Generic[_T]):
    condition: _T
    if_true: Sequence[_T]
    if_false: Sequence[_T]
    captured: Sequence[_T]  # What the arms use from outside, to be computed before either.


@dataclass(frozen=True)
class Branch:
    """Computes one of two arms, each of `count` tensors."""

    count: int

    def parts(self, operands: Sequence[_T]) -> BranchParts[_T]:
        (condition,), *others = _grouped(operands, 1, self.count, self.count)
        return BranchParts(condition, *others)

    def infer(self, *operands: Type) -> Type:
        parts = self.parts(operands)
        require(parts.condition == _BOOL_SCALAR, "the condition is {}", parts.condition)
        _require_alike(parts.if_true, parts.if_false, "one branch gives {}, and the other {}")
        return _NO_TENSOR


class LoopParts(NamedTuple, Generic[_T]):
    limit: _T
    trip: _T
    initial: Sequence[_T]
    state: Sequence[_T]
    following: Sequence[_T]
    scanned: Sequence[_T]
    items: Sequence[_T]
    collected: Sequence[_T]
    captured: Sequence[_T]

    @property
    def parameters(self) -> tuple[_T, ...]:
        return (self.trip, *self.state, *self.items)


@dataclass(frozen=True)
class Loop:
    """Repeats a body `limit` times, or until the first of its loop-carried tensors is false.

    Each trip takes the next item of every scanned tensor. The results are the last state, and then
    the stack of each collected tensor.
    """

    carried: int
    scanned: int
    collected: int

    def parts(self, operands: Sequence[_T]) -> LoopParts[_T]:
        counts = (*[self.carried] * 3, *[self.scanned] * 2, self.collected)
        (limit, trip), *others = _grouped(operands, 2, *counts)
        return LoopParts(limit, trip, *others)

    def infer(self, *operands: Type) -> Type:
        parts = self.parts(operands)
        require(parts.limit == parts.trip == _INT_SCALAR, "the trip count is {}", parts.limit)
        require(parts.state[:1] == (_BOOL_SCALAR,), "the condition is not a boolean scalar")
        for given in (parts.initial, parts.following):
            _require_alike(parts.state, given, "its state turns from {} into {}")
        require(all(each.shape for each in parts.scanned), "a scalar cannot be scanned")
        items = [Type(each.dtype, each.shape[1:]) for each in parts.scanned]
        _require_alike(parts.items, items, "it expects items of {}, and gets {}")
        return _NO_TENSOR


Control = Measure | Parameter | Result | Refusal | Draw | Branch | Loop


def certain_operands(op: object, operands: Sequence[_T]) -> Sequence[_T]:
    """The operands that are computed unconditionally: all but the inside of a branch or a loop."""
    if isinstance(op, Branch):
        branch = op.parts(operands)
        return (branch.condition, *branch.captured)
    if isinstance(op, Loop):
        loop = op.parts(operands)
        return (loop.limit, *loop.initial, *loop.scanned, *loop.captured)
    return operands


def _defining(dtype: DType, shape: Dims, symbols: Sequence[str]) -> Type:
    require(set(symbols) <= set(map(dims.symbol_name, shape)), "a symbol that names no axis")
    return Type(dtype, shape)


def _grouped(operands: Sequence[_T], *counts: int) -> list[tuple[_T, ...]]:
    """Groups of these sizes, and then the rest."""
    require(min(counts) >= 0 and sum(counts) <= len(operands), "too few operands")
    groups, start = [], 0
    for count in counts:
        groups.append(tuple(operands[start : start + count]))
        start += count
    return [*groups, tuple(operands[start:])]


def _require_alike(first: Sequence[Type], second: Sequence[Type], problem: str) -> None:
    for a, b in zip(first, second, strict=True):
        require(a.dtype is b.dtype and len(a.shape) == len(b.shape), problem, a, b)
