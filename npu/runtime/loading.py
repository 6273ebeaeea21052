"""Opens a model, in whichever form it comes, as a compiled model."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from npu.compiler.compiled import CompiledModel, compile_onnx, open_stcm
from npu.compiler.options import DEFAULT_OPTIONS, CompileOptions
from npu.errors import InputError, ModelError, quoted
from npu.isa import stcm
from npu.isa.dtypes import Array
from npu.isa.memory import allocate
from npu.runtime.external_data import load_external_data
from npu.runtime.sources import blaming, fetched

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto | CompiledModel


def open_model(model: ModelSource, options: CompileOptions = DEFAULT_OPTIONS) -> CompiledModel:
    if isinstance(model, str | os.PathLike):
        parsed = read_model(model)
        with blaming(model):
            return open_model(parsed, options)
    if isinstance(model, bytes):
        return open_model(parse_model(np.frombuffer(model, np.uint8)), options)
    if isinstance(model, onnx.ModelProto):
        return compile_onnx(model, options)
    if not isinstance(model, CompiledModel):
        raise InputError(f"a model is a path, bytes or a ModelProto, not {type(model).__name__}")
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
    if options.level is not None and options.level != model.level:
        return replace(model, level=options.level, programs=())
    return model


def read_model(source: str | os.PathLike[str]) -> onnx.ModelProto | CompiledModel:
    """A file or an address, with its external data."""
    with fetched(source) as path, blaming(source):
        parsed = parse_model(read_file(path))
        if isinstance(parsed, onnx.ModelProto):
            load_external_data(parsed, path.parent)
        return parsed


def read_file(path: Path) -> Array:
    # A copy: if the file were mapped, overwriting it would crash the process or change the answers.
    try:
        with path.open("rb") as file:
            data = allocate(os.fstat(file.fileno()).st_size)
            data = data[: file.readinto(data.data)]
    except OSError as error:
        raise ModelError(f"cannot read it: {error.strerror}") from error
    data.flags.writeable = False
    return data


def parse_model(data: Array) -> onnx.ModelProto | CompiledModel:
    """Its first bytes tell which kind a file is. External data is not read."""
    start = data[: len(stcm.MAGIC)].tobytes()
    if start and stcm.MAGIC.startswith(start):
        return open_stcm(data)
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data.data)  # type: ignore[arg-type]
    except DecodeError:
        model.Clear()
    # The opsets come after the graph, so a file that was cut between the two has none.
    if not model.graph.output or not model.opset_import:
        raise ModelError("it is not an ONNX or .stcm model, or it is truncated")
    return model
