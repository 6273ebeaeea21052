"""Opens a model, in whichever form it comes, as a compiled model.

onnx and the frontend are imported only for an ONNX model: a .stcm file starts sooner without them.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from npu.compiler.compiled import CompiledModel, open_stcm
from npu.compiler.general import General, has_tied_axes, may_ignore_inputs
from npu.compiler.ir.named_axes import known_shapes
from npu.compiler.options import DEFAULT_OPTIONS, CompileOptions
from npu.compiler.storage import graph_format
from npu.errors import InputError, ModelError, quoted
from npu.hardware.spec import MIB
from npu.isa.dtypes import Array
from npu.isa.memory import allocate
from npu.isa.storage import stcm
from npu.progress import working_on
from npu.runtime.device.background import mapped_on_threads
from npu.runtime.programs.executables import gc_paused
from npu.runtime.user_files.kernel_lists import KernelList, kernels_of
from npu.runtime.user_files.node_lists import NodeList, node_names
from npu.sources.addresses import naming_source
from npu.sources.lfs import HEAD_BYTES, LFS_POINTER, is_lfs_pointer
from npu.sources.resolve import fetched, is_remote

if TYPE_CHECKING:
    import onnx

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | CompiledModel"

_CHUNK_BYTES = 8 * MIB


def user_options(
    precision: str | None,
    level: int | None,
    keep_fp32: NodeList | None,
    kernels: KernelList | None,
    watch: Sequence[str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
) -> CompileOptions:
    """Options from a public function's or a command's arguments, reading any files they name."""
    kept, custom, lengths = node_names(keep_fp32), kernels_of(kernels), dict(dims or {})
    watched = (watch,) if isinstance(watch, str) else tuple(map(str, watch or ()))
    examples = {name: tuple(shape) for name, shape in (shapes or {}).items()}
    return CompileOptions(
        precision, kept, watched, examples, level=level, kernels=custom, lengths=lengths
    )


def open_model(
    model: ModelSource, options: CompileOptions = DEFAULT_OPTIONS, self_contained: bool = False
) -> CompiledModel:
    """Read a model and, if it is ONNX, compile it.

    The general graph, for inputs whose axes of one name differ in length, is compiled lazily by
    reading `model` again. It is compiled now if the result must be `self_contained`, as for saving,
    or if the model is likely to need it.
    """
    parsed = _parsed(model)
    with naming_source(model) if isinstance(model, str | os.PathLike) else nullcontext():
        if isinstance(parsed, CompiledModel):
            return _adjusted(parsed, options)

        from npu.compiler.from_onnx import compile_onnx, with_general

        with working_on("Compiling the model"):
            usual = compile_onnx(parsed, options)
            if not has_tied_axes(usual.graph):
                return usual
            if self_contained or may_ignore_inputs(usual.graph):
                return with_general(parsed, options, usual)
    if isinstance(model, str | os.PathLike) and not is_remote(os.fspath(model)):
        model = Path(model).absolute()
    return replace(usual, make_general=partial(_general_from_source, model, options, usual))


def _parsed(model: ModelSource) -> "onnx.ModelProto | CompiledModel":
    if isinstance(model, str | os.PathLike):
        return read_model(model)
    if isinstance(model, bytes):
        data = np.frombuffer(model, np.uint8)
        return parse_model(_aligned_copy(data) if stcm.is_stcm(model) else data)
    if isinstance(model, CompiledModel):
        return model

    import onnx

    if not isinstance(model, onnx.ModelProto):
        raise InputError(f"a model is a path, bytes or a ModelProto, not {type(model).__name__}")
    return model


def _general_from_source(
    source: ModelSource, options: CompileOptions, usual: CompiledModel
) -> General:
    """Read the source again: keeping it would double the memory of models that never need it.

    The source is known to be unchanged if it compiles to the same usual graph and weights again.
    """
    from npu.compiler.from_onnx import compile_general, compile_onnx

    with working_on("Compiling the model for axes that differ"):
        try:
            parsed = _parsed(source)
            if isinstance(parsed, CompiledModel) or not _same(compile_onnx(parsed, options), usual):
                raise ModelError("it has changed since it was loaded")
        except (ModelError, InputError) as error:
            raise ModelError(
                f"for that the model's source is needed again ({error}); leave it in place, or "
                "load what `npu.compile` or `stc compile` makes of it"
            ) from error
        return compile_general(parsed, options, usual)


def _same(a: CompiledModel, b: CompiledModel) -> bool:
    same_graph = graph_format.encode(a.graph) == graph_format.encode(b.graph)
    return same_graph and np.array_equal(a.weights, b.weights)


def _adjusted(model: CompiledModel, options: CompileOptions) -> CompiledModel:
    """Apply the options to a model that is compiled already, or reject those that cannot be."""
    if options.precision not in (None, model.precision):
        raise InputError(
            f"the model was compiled for {model.precision}, not {quoted(options.precision)}; "
            "leave the precision out, or compile its ONNX file again"
        )
    if options.calibration:
        raise InputError("the model is compiled already; to calibrate it, give its ONNX file")
    if options.keep_fp32 or options.watch:
        raise InputError(
            "the model is compiled already; to keep nodes in FP32 or watch tensors, "
            "give its ONNX file"
        )
    if options.kernels:
        raise InputError("the model is compiled already, and has its kernels; leave them out")
    if options.level is not None and options.level != model.level:
        model = replace(model, level=options.level, programs=())
    return model.taking(known_shapes(model.axes, options.shapes, options.lengths))


def _aligned_copy(data: Array) -> Array:
    """A copy in which weights are aligned and on huge pages, as those of a file are."""
    copy = allocate(len(data))
    copy[:] = data
    copy.flags.writeable = False
    return copy


def read_model(source: str | os.PathLike[str]) -> "onnx.ModelProto | CompiledModel":
    """Read a file or a URL, with its external data."""
    with fetched(source) as path, naming_source(source):
        with _opened(path) as file:
            if stcm.is_stcm(file.peek()):
                return _read_stcm(file)

        from npu.sources.external_data import load_external_data

        model = _parse_onnx(read_file(path))
        load_external_data(model, path.parent)
        return model


def read_file(path: Path) -> Array:
    with _opened(path) as file:
        data = _buffer_for(file)
        data = data[: file.readinto(data.data)]
    data.flags.writeable = False
    return data


@gc_paused()
def _read_stcm(file: BufferedReader) -> CompiledModel:
    """Reading and hashing overlap on two threads, since either can be the slower."""
    data = _buffer_for(file)

    def fill(start: int) -> Array:
        chunk = data[start : start + _CHUNK_BYTES]
        file.readinto(chunk.data)
        return chunk

    with mapped_on_threads(fill, range(0, len(data), _CHUNK_BYTES), 1, "npu-reader") as chunks:
        digest = stcm.digest_of(chunks)
    data.flags.writeable = False
    return open_stcm(data, digest)


def _buffer_for(file: BufferedReader) -> Array:
    # A copy: if the file were mapped, overwriting it would crash the process or change the answers.
    return allocate(os.fstat(file.fileno()).st_size)


@contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise ModelError(f"cannot read it: {error.strerror}") from error


def parse_model(data: Array) -> "onnx.ModelProto | CompiledModel":
    """Parse an ONNX or .stcm file's bytes. External data is not read."""
    return open_stcm(data) if stcm.is_stcm(data[: len(stcm.MAGIC)].tobytes()) else _parse_onnx(data)


def _parse_onnx(data: Array) -> "onnx.ModelProto":
    import onnx
    from google.protobuf.message import DecodeError

    model = onnx.ModelProto()
    try:
        model.ParseFromString(data.data)  # type: ignore[arg-type]
    except DecodeError:
        model.Clear()
    # The opsets come after the graph, so a file that was cut between the two has none.
    if not model.graph.output or not model.opset_import:
        if is_lfs_pointer(data[:HEAD_BYTES].tobytes()):
            raise ModelError(f"it is {LFS_POINTER}")
        raise ModelError("it is not an ONNX or .stcm model, or it is truncated or damaged")
    return model
