"""The `kernel` decorator. A direct call is compiled and run as a model of one node."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, update_wrapper
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.compiler.custom.validation import MAX_NPCS
from npu.compiler.ir.custom_form import Definition
from npu.compiler.ir.custom_primitive import CustomOperator, outputs_of
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Input, Type
from npu.errors import InputError, quoted
from npu.hardware.spec import STCP920
from npu.isa.dtypes import Array, DType
from npu.isa.memory import allocate
from npu.kernels.tracing import KernelSpec, Trace, trace
from npu.runtime.device.devices import get_device
from npu.runtime.device.tensor import cluster_of
from npu.runtime.eager.handle import host_array, ready_feeds
from npu.runtime.eager.tensor import Tensor
from npu.runtime.execution.load_target import TransientModel
from npu.runtime.programs.executables import check_executor, gc_paused

if TYPE_CHECKING:
    from npu.profiling.profile import Profile

MAX_TRACES = 128
_Function = Callable[..., None]
_Attributes = tuple[tuple[str, str, object], ...]


class Kernel(CustomOperator):
    """A custom kernel. `operator` is its ONNX operator's domain and name."""

    def __init__(self, spec: KernelSpec, operator: str) -> None:
        self._spec, self.operator = spec, operator
        update_wrapper(self, spec.function, updated=())

    def __repr__(self) -> str:
        return f"<kernel {self._spec.name} of {self._spec.source}>"

    def __call__(self, *inputs: Any, executor: str = "jit", **attributes: Any) -> Any:
        """Return its output, or a tuple of them: tensors if any input is one, or else arrays."""
        check_executor(executor)
        values = [x if isinstance(x, Tensor) else host_array(x) for x in inputs]
        traced, model = _prepare(self._spec, _types(values), _frozen(attributes), executor)
        feeds = _feeds(model.compiled, values)
        ready = ready_feeds(feeds)
        own = cluster_of(ready.values())
        results: list[Any]
        with model.loaded_on(own or get_device()._cluster) as loaded:
            if own:
                results = list(map(Tensor, loaded.run_on_device(ready).values()))
            else:
                results = list(loaded.run(feeds).values())
        count = traced.output_count
        for each in traced.prints:
            parts = (
                x if isinstance(x, str) else np.asarray(results[count + x]) for x in each.parts
            )
            print(f"npc {each.npc}:", *parts)
        return results[0] if count == 1 else tuple(results[:count])

    def profile(self, *inputs: Any, **attributes: Any) -> "Profile":
        """As `npu.profile`, for a call with these arguments. Nothing is printed."""
        from npu.profiling.profile import named_profile

        arrays = [x.numpy() if isinstance(x, Tensor) else host_array(x) for x in inputs]
        compiled = _model(self._define(_types(arrays), attributes))
        return named_profile(self._spec.name, compiled, _feeds(compiled, arrays))

    def _define(self, inputs: Sequence[Type], attributes: Mapping[str, object]) -> Definition:
        return _trace(self._spec, tuple(inputs), _frozen(attributes), False).definition


@overload
def kernel(function: _Function, /) -> Kernel: ...
@overload
def kernel(
    *,
    outputs: Callable[..., object] | None = None,
    operator: str | None = None,
    independent_rows: bool = False,
    npcs: int = STCP920.npcs_per_cluster,
) -> Callable[[_Function], Kernel]: ...
def kernel(
    function: _Function | None = None,
    /,
    *,
    outputs: Callable[..., object] | None = None,
    operator: str | None = None,
    independent_rows: bool = False,
    npcs: int = STCP920.npcs_per_cluster,
) -> Kernel | Callable[[_Function], Kernel]:
    """Make a kernel of `function(k, *inputs, *outputs, **attributes)`, where `k` is an `Npc`.

    Args:
        outputs: given the inputs' `shape` and `dtype`, returns an input for an output like it, or a
            (shape, dtype), or a list of those. By default, one like the first input.
        operator: its domain and name in ONNX. By default "custom." and the function's name.
        independent_rows: declares that row i of each output depends only on row i of the batch, so
            that a server may batch requests. It is verified for each shape of a model.
        npcs: how many NPCs run it.
    """
    if type(npcs) is not int or not 0 < npcs <= MAX_NPCS:
        raise InputError(f"npcs must be from 1 to {MAX_NPCS}, not {npcs!r}")
    if outputs is not None and not callable(outputs):
        raise InputError("outputs must be a function of the inputs, such as `lambda x: x`")
    if operator is not None:
        domain, _, name = str(operator).rpartition(".")
        if domain in ("", "ai.onnx") or not name:
            raise InputError(
                f"the operator {quoted(operator)} needs its own domain, as in com.example.Swish"
            )

    def decorate(function: _Function) -> Kernel:
        if not inspect.isfunction(function):
            raise InputError(f"a kernel is made of a function, not {type(function).__name__}")
        spec = KernelSpec(function, outputs, npcs, bool(independent_rows))
        return Kernel(spec, operator or f"custom.{spec.name}")

    return decorate if function is None else decorate(function)


def _types(values: Sequence[Tensor | Array]) -> tuple[Type, ...]:
    return tuple(Type(DType(each.dtype.name), each.shape) for each in values)


def _frozen(attributes: Mapping[str, object]) -> _Attributes:
    """A cache key. It includes each value's repr, since 1, 1.0 and True compare equal."""
    values = {k: tuple(v) if isinstance(v, list) else v for k, v in sorted(attributes.items())}
    for name, value in values.items():
        try:
            hash(value)
        except TypeError:
            raise InputError(
                f"the attribute {quoted(name)} is a {type(value).__name__}; attributes are "
                "numbers, text or lists of them, and tensors are positional"
            ) from None
    return tuple((name, repr(value), value) for name, value in values.items())


def _feeds(compiled: CompiledModel, values: Sequence[Any]) -> dict[str, Any]:
    names = [node.op.name for node in compiled.graph.inputs if isinstance(node.op, Input)]
    return dict(zip(names, values, strict=True))


def _model(definition: Definition) -> CompiledModel:
    """The model's precision converts nothing here. It only marks FP32 timing as extrapolated."""
    inputs = tuple(
        Node.make(Input(x.name, x.dtype, tuple(map(int, x.shape))), (), x.name)
        for x in definition.arguments[: definition.input_count]
    )
    outputs = {
        str(x.position): Node.make(x, inputs, definition.name) for x in outputs_of(definition)
    }
    is_wide = any(each.dtype in (DType.FP32, DType.FP64) for each in inputs)
    return CompiledModel(Graph(inputs, outputs), allocate(0), "fp32" if is_wide else "fp16")


@lru_cache(MAX_TRACES)
@gc_paused()
def _trace(
    spec: KernelSpec, inputs: tuple[Type, ...], attributes: _Attributes, prints: bool
) -> Trace:
    return trace(spec, inputs, {name: value for name, _, value in attributes}, prints)


@lru_cache(MAX_TRACES)
def _prepare(
    spec: KernelSpec, inputs: tuple[Type, ...], attributes: _Attributes, executor: str
) -> tuple[Trace, TransientModel]:
    traced = _trace(spec, inputs, attributes, True)
    return traced, TransientModel(_model(traced.definition), executor)
