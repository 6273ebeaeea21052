"""Registers com.microsoft operators and validates their nodes, for which onnx has no schemas."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import zip_longest
from typing import Any, TypeVar

from npu.compiler.frontend.context import Context, Converter, operator
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType

_C = TypeVar("_C", bound=Converter)
_Number = TypeVar("_Number", int, float)


def contrib(*names: str) -> Callable[[_C], _C]:
    """As `operator`. The signature is the schema: an input is optional if it may be None."""

    def register(converter: _C) -> _C:
        _, *formals = inspect.signature(converter).parameters.values()

        @operator(*(f"com.microsoft.{name}" for name in names))
        @wraps(converter)
        def validated(b: Context, *given: Node | None) -> Any:
            if len(given) > len(formals):
                raise ValueError(f"it takes at most {len(formals)} inputs, not {len(given)}")
            for formal, x in zip_longest(formals, given):
                if x is None and formal.annotation is Node:
                    raise ValueError(f"its input {formal.name} is missing")
            return converter(b, *given, *[None] * (len(formals) - len(given)))

        return converter

    return register


def number(b: Context, name: str, default: _Number) -> _Number:
    """An attribute, which must have the type of its default."""
    value = b.attribute(name, default)
    if not isinstance(value, type(default)):
        raise ValueError(f"the attribute {name} must be {type(default).__name__.upper()}")
    return value


def positive(b: Context, name: str) -> int:
    if not isinstance(value := b.required(name), int) or value <= 0:
        raise ValueError(f"the attribute {name} must be a positive INT")
    return value


def reject(remedy: str, **inputs: Node | None) -> None:
    """Raise ValueError if any of these optional inputs is given."""
    for name, x in inputs.items():
        if x is not None:
            raise ValueError(f"its input {name} is not supported; {remedy}")


def shaped(b: Context, x: Node, name: str, *shape: Dim | None) -> Node:
    """`x` with these formulas for its lengths, which a run checks. None stands for any length."""
    return b.reshape(x, _lengths(x, name, shape))


def broadcasting(b: Context, x: Node, name: str, *shape: Dim) -> Node:
    """As `shaped`, but a length of one may stand for any other."""
    wanted = [None if own == 1 else size for own, size in zip(x.shape, shape, strict=False)]
    return b.broadcast(x, _lengths(x, name, [*wanted, *shape[x.rank :]]))


def _lengths(x: Node, name: str, shape: Sequence[Dim | None]) -> list[Dim]:
    pairs = list(zip(x.shape, shape, strict=False))
    if x.rank != len(shape) or any(n is not None and dims.differ(own, n) for own, n in pairs):
        wanted = ",".join("?" if size is None else str(size) for size in shape)
        raise ValueError(f"its input {name} must have the shape [{wanted}], but is {x.type}")
    return [own if size is None else size for own, size in pairs]


def as_indices(b: Context, x: Node, name: str) -> Node:
    if x.dtype.kind not in "iu":
        raise ValueError(f"its input {name} must be integers, but is {x.type}")
    return b.cast(x, DType.INT64)


def biased(b: Context, x: Node, bias: Node | None, name: str = "bias") -> Node:
    """`x` plus an optional vector along its last axis."""
    return b.add(x, shaped(b, bias, name, x.shape[-1])) if bias else x
