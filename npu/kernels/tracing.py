"""Traces a custom kernel: runs its function once for each NPC, and returns its definition."""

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
from npu.kernels.lines import user_code_error
from npu.kernels.npc import LEFT_EARLY, Npc
from npu.kernels.recording import Printed, Recording, SharedRecording
from npu.kernels.tiles import Tile


class TensorType(NamedTuple):
    """What a kernel's `outputs` function is given for each input, and gives for each output."""

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class KernelSpec:
    """The function and the decorator's arguments."""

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
    spec: KernelSpec, inputs: Sequence[Type], attributes: Mapping[str, object], prints: bool = False
) -> Trace:
    try:
        return _trace(spec, inputs, attributes, SharedRecording([] if prints else None))
    except NpuError:
        raise
    except Exception as error:
        raise user_code_error(error, spec.source) from error


def _trace(
    spec: KernelSpec,
    inputs: Sequence[Type],
    attributes: Mapping[str, object],
    common: SharedRecording,
) -> Trace:
    line = common.line(spec.source)
    outputs = _output_types(spec, inputs, attributes)
    types = [*inputs, *outputs]
    names = _names(spec, len(inputs), len(outputs), attributes)
    recordings = [Recording(common, npc) for npc in range(spec.npcs)]
    for recording in recordings:
        tiles = (Tile(recording, Space.DDR, View("arguments", n), *x) for n, x in enumerate(types))
        result = spec.function(Npc(recording, spec.npcs), *tiles, **attributes)
        recording.is_over = True
        if result is not None:
            raise spec.error("returns a value; a kernel writes to its last parameters, with k.dma")
        if len(recording.blocks) > 1:
            raise spec.error(f"ends early: {LEFT_EARLY}")
    arguments = [
        Argument(name, each.dtype, tuple(map(stored, each.shape)))
        for name, each in zip(names, types, strict=True)
    ]
    if common.hidden:
        for recording in recordings:
            recording.blocks[0].append(form.Barrier(line))
    for argument, staged in common.hidden:
        recordings[0].blocks[0].append(form.Move(line, View("arguments", len(arguments)), staged))
        arguments.append(argument)
    definition = Definition(
        name=spec.name,
        files=tuple(common.files),
        line=line,
        symbols=tuple(sorted({x for each in inputs for n in each.shape for x in dims.symbols(n)})),
        arguments=tuple(arguments),
        input_count=len(inputs),
        shared=tuple(common.shared),
        bodies=tuple(Body(tuple(each.own), tuple(each.blocks[0])) for each in recordings),
        independent_rows=spec.independent_rows,
    )
    try:
        check_definition(definition)
    except ValueError as error:
        raise spec.error(f"is invalid: {error}") from None
    printed = sorted(common.prints or (), key=lambda each: (each.phase, each.npc))
    return Trace(definition, len(outputs), printed)


def _output_types(
    spec: KernelSpec, inputs: Sequence[Type], attributes: Mapping[str, object]
) -> list[Type]:
    if spec.outputs is None:
        if not inputs:
            raise spec.error("has no input, so it needs `outputs`")
        return [inputs[0]]
    defaults = getattr(inspect.unwrap(spec.function), "__kwdefaults__", None) or {}
    signature = inspect.signature(spec.outputs)
    asked = {k: v for k, v in {**defaults, **attributes}.items() if k in signature.parameters}
    given = [TensorType(tuple(map(length_of, x.shape)), x.dtype.numpy) for x in inputs]
    try:
        signature.bind(*given, **asked)
    except TypeError as error:
        raise spec.error(f"cannot take {len(inputs)} inputs: {error}") from None
    result = spec.outputs(*given, **asked)
    results: list[Any] = result if isinstance(result, list) else [result]
    if not results or not all(_is_type(each) for each in results):
        raise spec.error("needs `outputs` to give an input, a (shape, dtype), or a list of them")
    types = [Type(element_type(dtype), shape_of(shape)) for shape, dtype in results]
    for each in types:
        if any(isinstance(size, int) and size < 0 for size in each.shape):
            raise spec.error(f"cannot have an output of {each}")
    return types


def _is_type(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and not isinstance(value[0], TensorType)


def _names(
    spec: KernelSpec, inputs: int, outputs: int, attributes: Mapping[str, object]
) -> list[str]:
    """The names of the tensor arguments, after checking the call against the signature."""
    try:
        bound = inspect.signature(spec.function).bind(*range(-1, inputs + outputs), **attributes)
    except TypeError as error:
        given = f"{inputs} inputs and {outputs} outputs"
        raise spec.error(f"cannot take {given}, and these attributes: {error}") from None
    names: list[str] = []
    for name, value in bound.arguments.items():
        is_many = isinstance(value, tuple) and name not in attributes
        names += [f"{name}[{n}]" for n in range(len(value))] if is_many else [name]
    return names[1 : 1 + inputs + outputs]
