"""The public way to compile and run models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from npu.compiler.compiled import CompiledModel
from npu.compiler.options import CompileOptions
from npu.errors import InputError, quoted
from npu.hardware.spec import STCP920
from npu.isa.dtypes import Array
from npu.isa.verifier import verify
from npu.runtime.loading import ModelSource, open_model
from npu.runtime.model import LoadedModel
from npu.runtime.signature import Signature, TensorInfo


class InferenceSession:
    """A model loaded on the card, with the methods of ONNX Runtime's class of this name.

    Several threads may call `run` at once; each run takes one of the card's clusters.

    Args:
        model: the path of an .onnx or .stcm file, `hf://owner/repo`, the bytes of such a file,
            a ModelProto, or the result of `npu.compile`.
        precision: "fp16" or "fp32". By default "fp16", or whatever a compiled model has.
        threads: host threads for one run. By default, as many as the process may use.
        executor: "jit", or "reference" for the slow interpreter that defines the instructions.
    """

    def __init__(
        self,
        model: ModelSource,
        precision: str | None = None,
        threads: int | None = None,
        executor: str = "jit",
    ) -> None:
        options = CompileOptions(precision)
        self._model = LoadedModel.load(model, options, threads=threads, executor=executor)
        self._model.warm()

    def get_inputs(self) -> list[TensorInfo]:
        return list(self._model.inputs)

    def get_outputs(self) -> list[TensorInfo]:
        return list(self._model.outputs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, ArrayLike]
    ) -> list[Array]:
        """The outputs that are named, or all of them. The first use of a shape compiles for it."""
        feeds = {name: self._as_array(name, value) for name, value in input_feed.items()}
        outputs = self._model.run(feeds, output_names)
        return [outputs[name] for name in output_names or outputs]

    def _as_array(self, name: str, value: ArrayLike) -> Array:
        """Arrays must have the input's type. Lists of Python numbers are given it."""
        if hasattr(value, "dtype"):
            return np.asarray(value)
        dtype = next((info.dtype for info in self._model.inputs if info.name == name), None)
        try:
            found = np.asarray(value)
            lossy = (
                dtype is not None and found.size and found.dtype.kind not in "b" + _FITS[dtype.kind]
            )
            return found if lossy else np.asarray(value, dtype)
        except (ValueError, OverflowError) as error:
            raise InputError(f"input {quoted(name)}: {error}") from None


# For each kind of input, the kinds of Python number that it takes.
_FITS = {"b": "", "i": "iu", "u": "iu", "f": "iuf"}


def compile(
    model: ModelSource,
    precision: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> CompiledModel:
    """Compile a model, to `save` as a .stcm file. This needs no card.

    The result takes every shape that the model does. It comes with a ready program for `shapes`,
    or for the model's own if those are fixed.
    """
    examples = {name: tuple(shape) for name, shape in (shapes or {}).items()}
    compiled = open_model(model, CompileOptions(precision, shapes=examples))
    signature = Signature(compiled.graph)
    if not shapes and len(signature.fixed_shapes()) < len(signature.inputs):
        return compiled
    sizes = signature.check_shapes(examples)
    if not compiled.graph.is_static:  # Its data decides which programs it needs.
        return compiled
    program = compiled.lower(dict(sizes), STCP920)
    verify(program)
    others = (each for each in compiled.programs if each.inputs != program.inputs)
    return replace(compiled, programs=(*others, program))
