"""Opens a model, in whichever form it comes, as a compiled model."""

import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from npu.compiler.compiled import CompiledModel, compile_onnx, open_stcm
from npu.errors import InputError, ModelError, quoted
from npu.isa import stcm
from npu.isa.dtypes import Array
from npu.isa.memory import allocate
from npu.runtime import sources

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto | CompiledModel

DEFAULT_PRECISION = "fp16"


def open_model(model: ModelSource, precision: str | None = None) -> CompiledModel:
    """Without a `precision`, ONNX gets the default and a compiled model keeps its own."""
    if isinstance(model, CompiledModel):
        compiled = model
    elif isinstance(model, onnx.ModelProto):
        compiled = compile_onnx(model, precision or DEFAULT_PRECISION)
    elif isinstance(model, bytes):
        compiled = _open_bytes(np.frombuffer(model, np.uint8), None, precision)
    elif isinstance(model, str | os.PathLike):
        path = sources.resolve(model)
        try:
            compiled = _open_bytes(_read(path), path.parent, precision)
        except ModelError as error:
            raise ModelError(f"{os.fspath(model)}: {error}") from error
    else:
        raise InputError(f"a model is a path, bytes or a ModelProto, not {type(model).__name__}")
    if precision not in (None, compiled.precision):
        raise InputError(
            f"the model was compiled for {compiled.precision}, not {quoted(precision)}; "
            "leave the precision out, or compile its ONNX file again"
        )
    return compiled


def _read(path: Path) -> Array:
    # A copy: if the file were mapped, overwriting it would crash the process or change the answers.
    try:
        with path.open("rb") as file:
            data = allocate(os.fstat(file.fileno()).st_size)
            data = data[: file.readinto(data.data)]
    except OSError as error:
        raise ModelError(f"cannot read it: {error.strerror}") from error
    data.flags.writeable = False
    return data


def _open_bytes(data: Array, folder: Path | None, precision: str | None) -> CompiledModel:
    start = data[: len(stcm.MAGIC)].tobytes()
    if start and stcm.MAGIC.startswith(start):
        return open_stcm(data)
    return compile_onnx(_parse_onnx(data, folder), precision or DEFAULT_PRECISION)


def _parse_onnx(data: Array, folder: Path | None) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data.data)  # type: ignore[arg-type]
    except DecodeError:
        model.Clear()
    # The opsets come after the graph, so a file that was cut between the two has none.
    if not model.graph.output or not model.opset_import:
        raise ModelError("it is not an ONNX or .stcm model, or it is truncated")
    if folder is not None:
        try:
            onnx.load_external_data_for_model(model, str(folder))
        except (onnx.checker.ValidationError, OSError, ValueError, TypeError) as error:
            raise ModelError(f"cannot read its external data: {error}") from error
    return model
