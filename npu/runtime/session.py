"""The public way to run models."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.compiler.description import ModelMetadata
from npu.compiler.options import CompileOptions
from npu.errors import InputError
from npu.isa.dtypes import DType
from npu.runtime.deferred import DeferredModel, is_deferred
from npu.runtime.device.devices import chosen_cluster
from npu.runtime.eager.handle import ready_feeds
from npu.runtime.eager.tensor import Tensor
from npu.runtime.load import Loader, RunnableModel, loader
from npu.runtime.loading.models import (
    ModelSource,
    compile_parsed,
    naming,
    parsed_model,
    user_options,
)
from npu.runtime.ort.asynchronous import Callback, submit
from npu.runtime.ort.binding import IOBinding
from npu.runtime.ort.feeds import as_input
from npu.runtime.ort.interface import Interface, NodeArg
from npu.runtime.ort.native import (
    check_no_added_initializers,
    placeholder_handle,
)
from npu.runtime.ort.options import (
    PROVIDER,
    DefaultOptions,
    Providers,
    check_providers,
    check_session_options,
    thread_count,
    warn_of_unknown,
)
from npu.runtime.ort.termination import terminable
from npu.runtime.ort.values import Value
from npu.runtime.programs.executables import gc_paused
from npu.runtime.user_files.kernel_lists import KernelList
from npu.runtime.user_files.node_lists import NodeList

Feeds = Mapping[str, Any]  # Arrays, lists, OrtValues, or tensors of `npu.host`.
_CARD_TYPES = {each.numpy for each in DType}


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
        self._model, self._interface = _opened(source, options, load, self._sess_options)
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

    def get_profiling_start_time_ns(self) -> int:
        """Zero, as for a session that is not profiled."""
        return 0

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
                value = as_input(name, value, self._input_types.get(name))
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
        feeds = ready_feeds(self._as_inputs(input_feed))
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

    @property
    def _sess(self) -> object:
        return placeholder_handle()

    def _model_for(self, feeds: Feeds) -> RunnableModel:
        model = self._model
        return model.for_feeds(feeds) if isinstance(model, DeferredModel) else model

    def _run_in_place(self, output_names: Sequence[str] | None, input_feed: Feeds) -> list[Any]:
        """If any input is on the card, so are the outputs, unless it lacks one of their types."""
        feeds = self._as_inputs(input_feed)
        if any(isinstance(each, Tensor) for each in feeds.values()):
            outputs = self._model_for(feeds).outputs
            wanted = [x for x in outputs if not output_names or x.name in output_names]
            if all(not x.labels and x.dtype in _CARD_TYPES for x in wanted):
                return self.run_on_device(output_names, feeds)
        on_host = {name: np.asarray(value) for name, value in feeds.items()}
        return InferenceSession.run(self, output_names, on_host)

    def _as_inputs(self, input_feed: Feeds) -> dict[str, Any]:
        return {x: as_input(x, value, self._input_types.get(x)) for x, value in input_feed.items()}


def _one_of(name: str, first: Any, second: Any) -> Any:
    if first is not None and second is not None:
        raise TypeError(f"InferenceSession() got multiple values for argument {name!r}")
    return second if first is None else first


def _opened(
    source: ModelSource, options: CompileOptions, load: Loader, sess_options: object
) -> tuple[RunnableModel | DeferredModel, Interface]:
    with ExitStack() as files:
        parsed = files.enter_context(parsed_model(source))
        if not isinstance(parsed, CompiledModel):
            check_no_added_initializers(sess_options, parsed.proto)
            if is_deferred(parsed.proto):
                later = DeferredModel(source, parsed, files, options, load)
                with naming(source):
                    return later, Interface.declared(parsed.proto, later.usual, options.watch)
        with gc_paused():  # A library has often loaded a large heap, which collections would walk.
            compiled = compile_parsed(source, parsed, options)
    del parsed
    model = load(compiled)
    model.warm()
    return model, Interface.compiled(model, compiled.axes, compiled.description)
