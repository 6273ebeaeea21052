"""The public way to compile and run models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.named_axes import all_shapes
from npu.compiler.multicluster.cuts import FILLS
from npu.compiler.options import CompileOptions
from npu.errors import DeviceMemoryError, InputError, quoted
from npu.hardware.spec import STCP920
from npu.isa.dtypes import Array
from npu.isa.verification.verifier import verify
from npu.progress import working_on
from npu.runtime.device.devices import chosen_cluster
from npu.runtime.eager.handle import ready_feeds
from npu.runtime.eager.tensor import Tensor
from npu.runtime.load import load_model
from npu.runtime.loading.calibration import Samples, observe_ranges
from npu.runtime.loading.models import ModelSource, open_model, user_options
from npu.runtime.programs.cache import is_too_large_to_schedule
from npu.runtime.programs.signature import Signature, TensorInfo
from npu.runtime.user_files.kernel_lists import KernelList
from npu.runtime.user_files.node_lists import NodeList


class InferenceSession:
    """A model loaded on the card, with the methods of ONNX Runtime's class of this name.

    Several threads may call `run` at once; each run takes one of the card's clusters.

    Args:
        model: the path of an .onnx or .stcm file, its hf://, https:// or s3:// address, its bytes,
            a ModelProto, or the result of `npu.compile`.
        precision: "fp32", which converts nothing; or the lossy "fp16" or "int8". By default "fp32",
            or whatever a compiled model has.
        threads: host threads for one run. By default, as many as the process may use.
        executor: "jit", or "reference" for the slow interpreter that defines the instructions.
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
        model: ModelSource,
        precision: str | None = None,
        threads: int | None = None,
        executor: str = "jit",
        *,
        keep_fp32: NodeList | None = None,
        watch: Sequence[str] = (),
        strict_fp16: bool = False,
        level: int | None = None,
        clusters: int = 1,
        kernels: KernelList | None = None,
    ) -> None:
        self._model = load_model(
            model,
            user_options(precision, level, keep_fp32, kernels, watch),
            clusters=clusters,
            threads=threads,
            executor=executor,
            strict_fp16=strict_fp16,
        )
        self._model.warm()

    def get_inputs(self) -> list[TensorInfo]:
        return list(self._model.inputs)

    def get_outputs(self) -> list[TensorInfo]:
        return list(self._model.outputs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Tensor | ArrayLike]
    ) -> list[Array]:
        """The outputs that are named, or all of them."""
        feeds = {}
        for name, value in input_feed.items():
            if type(value) is np.ndarray:  # The usual case, inline for the sake of tiny models.
                feeds[name] = value
            elif isinstance(value, Tensor):
                return [each.numpy() for each in self.run_on_device(output_names, input_feed)]
            else:
                feeds[name] = self._as_array(name, value)
        outputs = self._model.run(feeds, output_names)
        return list(map(outputs.__getitem__, output_names or outputs))

    def run_on_device(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Tensor | ArrayLike]
    ) -> list[Tensor]:
        """As `run`, but the outputs stay on the card, as tensors of `npu.host`.

        It runs on the device of the tensors among the inputs or, if there are none, this thread's.
        """
        feeds = {
            name: value if isinstance(value, Tensor) else self._as_array(name, value)
            for name, value in input_feed.items()
        }
        stored = self._model.run_on_device(ready_feeds(feeds), output_names, chosen_cluster())
        outputs = {name: Tensor(each) for name, each in stored.items()}
        return [outputs[name] for name in output_names or outputs]

    def _as_array(self, name: str, value: ArrayLike) -> Array:
        """An array must already have the input's type. Python's numbers are converted to it."""
        if hasattr(value, "dtype"):
            return np.asarray(value)
        dtype = next((info.dtype for info in self._model.inputs if info.name == name), None)
        try:
            found = np.asarray(value)
            lossy = dtype is not None and found.size and found.dtype.kind not in _FITS[dtype.kind]
            return found if lossy else np.asarray(value, dtype)
        except (ValueError, OverflowError) as error:
            raise InputError(f"input {quoted(name)}: {error}") from None


# For each kind of input, the kinds of Python number that it takes.
_FITS = {"b": "b", "i": "biu", "u": "biu", "f": "biuf"}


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
