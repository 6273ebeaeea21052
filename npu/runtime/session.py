"""The public way to compile and run models."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from numbers import Number
from typing import Any

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.compiler.description import ModelMetadata
from npu.compiler.ir.element_types import type_of
from npu.compiler.ir.named_axes import all_shapes
from npu.compiler.multicluster.cuts import FILLS
from npu.compiler.options import CompileOptions
from npu.errors import DeviceMemoryError, InputError, quoted
from npu.hardware.spec import STCP920
from npu.isa.dtypes import Array, DType
from npu.isa.verification.verifier import verify
from npu.progress import working_on
from npu.runtime.deferred import DeferredModel, overridable_inputs, unranked_inputs
from npu.runtime.device.devices import chosen_cluster
from npu.runtime.eager.handle import ready_feeds
from npu.runtime.eager.tensor import Tensor
from npu.runtime.load import Loader, RunnableModel, loader
from npu.runtime.loading.calibration import Samples, observe_ranges
from npu.runtime.loading.models import (
    ModelSource,
    compile_parsed,
    naming,
    open_model,
    parsed_model,
    user_options,
)
from npu.runtime.ort.asynchronous import Callback, submit
from npu.runtime.ort.binding import IOBinding
from npu.runtime.ort.interface import Interface, NodeArg
from npu.runtime.ort.options import (
    PROVIDER,
    DefaultOptions,
    Providers,
    check_providers,
    check_session_options,
    thread_count,
    warn_of_unknown,
)
from npu.runtime.ort.placeholder import native_placeholder
from npu.runtime.ort.termination import terminable
from npu.runtime.ort.values import Value, unwrapped
from npu.runtime.programs.cache import is_too_large_to_schedule
from npu.runtime.programs.executables import gc_paused
from npu.runtime.programs.signature import Signature
from npu.runtime.user_files.kernel_lists import KernelList
from npu.runtime.user_files.node_lists import NodeList

Feeds = Mapping[str, Any]  # Arrays, lists, OrtValues, or tensors of `npu.host`.
_CARD_TYPES = {each.numpy for each in DType}
# For each kind of input but the floats, the kinds of Python value that it takes.
_FITS = {"b": "b", "i": "biu", "u": "biu", "O": "OSU"}


class InferenceSession:
    """A model loaded on the card. It can replace ONNX Runtime's class of this name.

    Several threads may call `run` at once; each run takes one of the card's clusters.
    `precision`, `threads` and `executor` may also follow the model by position, in that order.

    Args:
        model: the path of an .onnx or .stcm file, its hf://, https:// or s3:// address, its bytes,
            a ModelProto, or the result of `npu.compile`. ONNX Runtime calls it `path_or_bytes`.
        sess_options: an `onnxruntime.SessionOptions`, whose thread count is the default `threads`.
        providers, provider_options: any of ONNX Runtime's. The card runs the model in their place.
        precision: "fp32", which converts nothing; or the lossy "fp16" or "int8". By default "fp32",
            or whatever a compiled model has.
        threads: host threads for one run. By default, as many as the process may use.
        executor: "jit", the default, or "reference" for the slow interpreter that defines the
            instructions.
        keep_fp32: names of nodes to keep in FP32, or the path of what `stc hpaa --fix` wrote.
        watch: names of the model's tensors, which become extra outputs.
        strict_fp16: fail a run that overflows FP16, instead of retrying it in FP32.
        level: the optimisation level, 0 to 3. By default 3, or whatever a compiled model has.
        clusters: how many NPC clusters a run is split across: by batch (data parallel) or, if one
            has too little DDR for the model, by layers (pipeline parallel).
        kernels: custom kernels from `npu.kernels`, or the paths of Python files that define them.
    """

    def __init__(
        self,
        model: "ModelSource | None" = None,
        sess_options: Any = None,
        providers: Providers | int | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | str | None = None,
        *,
        precision: str | None = None,
        threads: int | None = None,
        executor: str | None = None,
        keep_fp32: NodeList | None = None,
        watch: Sequence[str] = (),
        strict_fp16: bool = False,
        level: int | None = None,
        clusters: int = 1,
        kernels: KernelList | None = None,
        **kwargs: Any,
    ) -> None:
        source = _one_of("model", model, kwargs.pop("path_or_bytes", None))
        # The two sets of positional arguments have no type in common.
        if isinstance(sess_options, str):
            precision, sess_options = _one_of("precision", precision, sess_options), None
        if isinstance(providers, Number):
            threads, providers = _one_of("threads", threads, providers), None
        if isinstance(provider_options, str):
            executor, provider_options = _one_of("executor", executor, provider_options), None
        self._sess_options = DefaultOptions() if sess_options is None else sess_options
        check_session_options(self._sess_options)
        check_providers(providers, provider_options)
        warn_of_unknown(kwargs)
        threads = thread_count(self._sess_options) if threads is None else threads
        options = user_options(precision, level, keep_fp32, kernels, watch)
        load = loader(clusters, threads, "jit" if executor is None else executor, strict_fp16)
        self._model, self._interface = _opened(source, options, load)
        fed = (*self._interface.inputs, *self._interface.overridable)
        self._input_types = {each.name: each.dtype for each in fed}
        # The model itself, if a run needs neither a choice of compilation nor ZipMap's dicts.
        fixed = None if isinstance(self._model, DeferredModel) else self._model
        self._plain = None if fixed and any(x.labels for x in fixed.outputs) else fixed
        # optimum reads this private attribute of ONNX Runtime's sessions.
        self._model_path = os.fspath(source) if isinstance(source, str | os.PathLike) else None

    def get_inputs(self) -> list[NodeArg]:
        return list(self._interface.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._interface.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default value, and so need not be fed."""
        return list(self._interface.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._interface.metadata

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        """Always the CPU's, which tells a library to keep its tensors in the host's memory."""
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        """The model stays on the card."""
        check_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """Changes nothing: a run never falls back on the host."""

    def enable_fallback(self) -> None:
        """Changes nothing: a run never falls back on the host."""

    def end_profiling(self) -> str:
        """Returns no file's name, as for a session that is not profiled. See `npu.profile`."""
        return ""

    def run(
        self, output_names: Sequence[str] | None, input_feed: Feeds, run_options: Any = None
    ) -> list[Any]:
        """The outputs that are named, or all of them. `run_options.terminate` cancels the run."""
        if run_options is not None:
            with terminable(run_options):
                return InferenceSession.run(self, output_names, input_feed)
        feeds = {}
        for name, value in input_feed.items():
            if type(value) is not np.ndarray:  # The usual case is inline, for tiny models' sake.
                value = self._as_input(name, value)
                if isinstance(value, Tensor):
                    results = self._run_in_place(output_names, input_feed)
                    return [x.numpy() if isinstance(x, Tensor) else x for x in results]
            feeds[name] = value
        model = self._plain or self._model_for(feeds)
        outputs: dict[str, Any] = model.run(feeds, output_names)
        if not self._plain:
            maps = [info for info in model.outputs if info.labels and info.name in outputs]
            outputs |= {info.name: info.as_maps(outputs[info.name]) for info in maps}
        return list(map(outputs.__getitem__, output_names or outputs))

    def run_on_device(self, output_names: Sequence[str] | None, input_feed: Feeds) -> list[Tensor]:
        """As `run`, but the outputs stay on the card, as tensors of `npu.host`.

        It runs on the device of the tensors among the inputs or, if there are none, this thread's.
        """
        feeds = ready_feeds({name: self._as_input(name, x) for name, x in input_feed.items()})
        stored = self._model_for(feeds).run_on_device(feeds, output_names, chosen_cluster())
        outputs = {name: Tensor(each) for name, each in stored.items()}
        return [outputs[name] for name in output_names or outputs]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Feeds,
        run_options: Any = None,
    ) -> list[Value]:
        """As `run`, but each output has the methods of an OrtValue."""
        return list(map(Value, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        callback: Callback,
        user_data: object,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, which then calls `callback(outputs, user_data, error_text)`."""
        run = partial(self.run, list(output_names or ()), dict(input_feed), run_options)
        submit(run, callback, user_data)

    def io_binding(self) -> IOBinding:
        """New bindings of inputs and outputs to buffers on the host or the card."""
        return IOBinding(self._input_types, [each.name for each in self._interface.outputs])

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding):
            raise InputError(
                "what is bound to ONNX Runtime's own IOBinding cannot be read; use "
                "session.io_binding(), or set onnxruntime.IOBinding = "
                "npu.InferenceSession.io_binding before the library is imported"
            )
        with nullcontext() if run_options is None else terminable(run_options):
            iobinding._run(self._run_in_place)

    @cached_property
    def _sess(self) -> object:
        return native_placeholder()

    def _model_for(self, feeds: Feeds) -> RunnableModel:
        model = self._model
        return model.for_feeds(feeds) if isinstance(model, DeferredModel) else model

    def _run_in_place(self, output_names: Sequence[str] | None, input_feed: Feeds) -> list[Any]:
        """If any input is on the card, so are the outputs, unless it lacks one of their types."""
        feeds = {name: self._as_input(name, value) for name, value in input_feed.items()}
        if any(isinstance(each, Tensor) for each in feeds.values()):
            outputs = self._model_for(feeds).outputs
            wanted = [x for x in outputs if not output_names or x.name in output_names]
            if all(not x.labels and x.dtype in _CARD_TYPES for x in wanted):
                return self.run_on_device(output_names, feeds)
        on_host = {name: np.asarray(value) for name, value in feeds.items()}
        return InferenceSession.run(self, output_names, on_host)

    def _as_input(self, name: str, value: Any) -> Any:
        """An array must already have the input's type. Python's numbers are converted to it."""
        try:
            if isinstance(value := unwrapped(value), Tensor):
                return value
            dtype = None if hasattr(value, "dtype") else self._input_types.get(name)
            return np.asarray(value) if dtype is None else _converted(value, dtype)
        except (ValueError, OverflowError, InputError) as error:
            raise InputError(f"input {quoted(name)}: {error}") from None


def _one_of(name: str, first: Any, second: Any) -> Any:
    if first is not None and second is not None:
        raise TypeError(f"InferenceSession() got multiple values for argument {name!r}")
    return second if first is None else first


def _opened(
    source: ModelSource, options: CompileOptions, load: Loader
) -> tuple[RunnableModel | DeferredModel, Interface]:
    with ExitStack() as files:
        parsed = files.enter_context(parsed_model(source))
        if not isinstance(parsed, CompiledModel) and (
            unranked_inputs(parsed.proto) or overridable_inputs(parsed.proto)
        ):
            deferred = DeferredModel(source, parsed, files, options, load)
            with naming(source):
                return deferred, Interface.declared(parsed.proto, deferred.usual, options.watch)
        with gc_paused():  # A library has often loaded a large heap, which collections would walk.
            compiled = compile_parsed(source, parsed, options)
    del parsed
    model = load(compiled)
    model.warm()
    return model, Interface.compiled(model, compiled.axes, compiled.description)


def _converted(value: Any, dtype: np.dtype[Any]) -> Array:
    """Python values of the wrong kind keep their own type, so that the run rejects them."""
    found, known = np.asarray(value), type_of(dtype)
    kind = known.in_registers.numpy.kind if known and dtype.kind == "V" else dtype.kind
    if found.size and found.dtype.kind not in _FITS.get(kind, "biuf"):
        return found
    converted = np.asarray(value, dtype)
    # NumPy checks the range of its own integers, but those of 4 and 2 bits wrap round.
    if dtype.kind == "V" and kind in "iu" and (converted.astype(found.dtype) != found).any():
        raise OverflowError(f"a value is out of range for {dtype}")
    return converted


def compile(
    model: ModelSource,
    precision: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    keep_fp32: NodeList | None = None,
    watch: Sequence[str] = (),
    calibration: Samples | None = None,
    level: int | None = None,
    kernels: KernelList | None = None,
) -> CompiledModel:
    """Compile a model, to `save` as a .stcm file. Only calibration needs a card.

    The result takes every shape that the model does. It includes a scheduled program for `shapes`,
    or for the model's own if those are static. `dims` sets named axes in the inputs that `shapes`
    leaves out. The precision "int8" needs `calibration`: sample inputs, as an .npz file, a dict of
    arrays or a list of such dicts. `level` is the optimisation level, 0 to 3. `kernels` are the
    custom kernels for its custom operators, and are stored in it as data.
    """
    observe = None if calibration is None else partial(observe_ranges, calibration)
    options = user_options(precision, level, keep_fp32, kernels, watch, shapes, dims)
    options = replace(options, calibration=observe)
    return with_program(open_model(model, options, self_contained=True), options)


def with_program(compiled: CompiledModel, options: CompileOptions) -> CompiledModel:
    """Add a scheduled program for the options' shapes, or the model's own if those are static."""
    examples = all_shapes(compiled.axes, options.shapes, options.lengths)
    signature = Signature(compiled.graph)
    if not examples and len(signature.fixed_shapes()) < len(signature.inputs):
        return compiled
    sizes = signature.check_shapes(examples)
    if not compiled.graph.is_straight_line:  # Its data decides which programs it needs.
        return compiled
    if not examples and is_too_large_to_schedule(compiled.graph):
        return compiled
    try:
        with working_on("Compiling the program for these shapes"):
            program = compiled.lower(dict(sizes), STCP920)
    except DeviceMemoryError:
        if len(compiled.weights) > FILLS[0] * STCP920.ddr_bytes:
            return compiled  # It is for `clusters=N`, which makes a program for each part.
        raise
    verify(program)
    others = (each for each in compiled.programs if each.inputs != program.inputs)
    return replace(compiled, programs=(*others, program))
