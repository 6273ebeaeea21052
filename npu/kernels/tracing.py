"""Runs a kernel's function once for each NPC, and gives what it did as data."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npu.compiler.custom.validation import check_definition
from npu.compiler.ir import custom_form as form
from npu.compiler.ir.custom_form import Argument, Body, Definition, View
from npu.compiler.ir.primitives import Type
from npu.errors import KernelError, NpuError, quoted
from npu.isa import dims
from npu.isa.origins import Source
from npu.isa.tile import Space
from npu.kernels.expressions import element_type
from npu.kernels.lengths import length_of, shape_of, stored
from npu.kernels.lines import blamed
from npu.kernels.npc import LEFT_EARLY, Npc
from npu.kernels.recording import Common, Printed, Recording
from npu.kernels.tiles import Tile


class TensorType(NamedTuple):
    """What a kernel's `outputs` function is given for each input, and gives for each output."""

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Recipe:
    """All that was said to the decorator."""

    function: Callable[..., object]
    outputs: Callable[..., object] | None
    npcs: int
    independent_rows: bool

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def source(self) -> Source:
        code = inspect.unwrap(self.function).__code__
        return Source(code.co_filename, code.co_firstlineno)

    def error(self, problem: str) -> KernelError:
        return KernelError(f"{self.source}: kernel {quoted(self.name)} {problem}")


class Trace(NamedTuple):
    """After its `output_count` outputs, the definition has one for each tile that is printed."""

    definition: Definition
    output_count: int
    prints: Sequence[Printed]


def trace(
    recipe: Recipe, inputs: Sequence[Type], attributes: Mapping[str, object], prints: bool = False
) -> Trace:
    try:
        return _trace(recipe, inputs, attributes, Common([] if prints else None))
    except NpuError:
        raise
    except Exception as error:
        raise blamed(error, recipe.source) from error


def _trace(
    recipe: Recipe, inputs: Sequence[Type], attributes: Mapping[str, object], common: Common
) -> Trace:
    line = common.line(recipe.source)
    outputs = _output_types(recipe, inputs, attributes)
    types = [*inputs, *outputs]
    names = _names(recipe, len(inputs), len(outputs), attributes)
    recordings = [Recording(common, npc) for npc in range(recipe.npcs)]
    for recording in recordings:
        tiles = (Tile(recording, Space.DDR, View("arguments", n), *x) for n, x in enumerate(types))
        result = recipe.function(Npc(recording, recipe.npcs), *tiles, **attributes)
        recording.is_over = True
        if result is not None:
            raise recipe.error(
                "returns a value; a kernel writes to its last parameters, with k.dma"
            )
        if len(recording.blocks) > 1:
            raise recipe.error(f"is cut short: {LEFT_EARLY}")
    arguments = [
        Argument(name, each.dtype, tuple(map(stored, each.shape)))
        for name, each in zip(names, types, strict=True)
    ]
    if common.hidden:
        for recording in recordings:
            recording.blocks[0].append(form.Barrier(line))
    for argument, stop in common.hidden:
        recordings[0].blocks[0].append(form.Move(line, View("arguments", len(arguments)), stop))
        arguments.append(argument)
    definition = Definition(
        name=recipe.name,
        files=tuple(common.files),
        line=line,
        symbols=tuple(sorted({x for each in inputs for n in each.shape for x in dims.symbols(n)})),
        arguments=tuple(arguments),
        input_count=len(inputs),
        shared=tuple(common.shared),
        bodies=tuple(Body(tuple(each.own), tuple(each.blocks[0])) for each in recordings),
        independent_rows=recipe.independent_rows,
    )
    try:
        check_definition(definition)
    except ValueError as error:
        raise recipe.error(f"cannot be kept: {error}") from None
    printed = sorted(common.prints or (), key=lambda each: (each.phase, each.npc))
    return Trace(definition, len(outputs), printed)


def _output_types(
    recipe: Recipe, inputs: Sequence[Type], attributes: Mapping[str, object]
) -> list[Type]:
    if recipe.outputs is None:
        if not inputs:
            raise recipe.error("has no input, so it needs `outputs`")
        return [inputs[0]]
    defaults = getattr(inspect.unwrap(recipe.function), "__kwdefaults__", None) or {}
    signature = inspect.signature(recipe.outputs)
    asked = {k: v for k, v in {**defaults, **attributes}.items() if k in signature.parameters}
    given = [TensorType(tuple(map(length_of, x.shape)), x.dtype.numpy) for x in inputs]
    try:
        signature.bind(*given, **asked)
    except TypeError as error:
        raise recipe.error(f"cannot take {len(inputs)} inputs: {error}") from None
    result = recipe.outputs(*given, **asked)
    results: list[Any] = result if isinstance(result, list) else [result]
    if not results or not all(_is_type(each) for each in results):
        raise recipe.error("needs `outputs` to give an input, a (shape, dtype), or a list of them")
    types = [Type(element_type(dtype), shape_of(shape)) for shape, dtype in results]
    for each in types:
        if any(isinstance(size, int) and size < 0 for size in each.shape):
            raise recipe.error(f"cannot have an output of {each}")
    return types


def _is_type(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and not isinstance(value[0], TensorType)


def _names(
    recipe: Recipe, inputs: int, outputs: int, attributes: Mapping[str, object]
) -> list[str]:
    """Of its arguments, once they and the attributes are seen to suit the function."""
    try:
        bound = inspect.signature(recipe.function).bind(*range(-1, inputs + outputs), **attributes)
    except TypeError as error:
        given = f"{inputs} inputs and {outputs} outputs"
        raise recipe.error(f"cannot take {given}, and these attributes: {error}") from None
    names: list[str] = []
    for name, value in bound.arguments.items():
        is_many = isinstance(value, tuple) and name not in attributes
        names += [f"{name}[{n}]" for n in range(len(value))] if is_many else [name]
    return names[1 : 1 + inputs + outputs]
