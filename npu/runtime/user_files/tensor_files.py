"""The tensors of commands: reads and writes .npy and .npz files, and prints outputs."""

import io
import json
import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu.compiler.ir.element_types import EmulatedType, as_text, type_of
from npu.errors import InputError, plain, quoted
from npu.files import check_destination, output_file

_VALUES_SHOWN = 6


def read_inputs(arguments: Sequence[str], input_names: Sequence[str]) -> dict[str, NDArray[Any]]:
    """Read `FILE.npz`, `NAME=FILE.npy` and, for a model with one input, `FILE.npy`."""
    inputs: dict[str, NDArray[Any]] = {}
    for argument in arguments:
        for name, tensor in _read_argument(argument, input_names).items():
            if name in inputs:
                raise InputError(f"input {quoted(name)} is given twice")
            inputs[name] = tensor
    return inputs


def read_typed_inputs(
    arguments: Sequence[str], dtypes: Mapping[str, np.dtype[Any] | None]
) -> dict[str, NDArray[Any]]:
    """As `read_inputs`. NumPy's files have no narrow types, so wider numbers may stand for them."""
    inputs = read_inputs(arguments, list(dtypes))
    for name, tensor in inputs.items():
        dtype = dtypes.get(name)
        if dtype is None or not (narrow := _narrow_type(dtype)):
            continue
        if tensor.dtype == np.dtype((np.void, dtype.itemsize)):  # What `numpy.save` makes of one.
            if narrow is not EmulatedType.BF16:  # No other has two bytes.
                raise InputError(
                    f"input {quoted(name)}: the file does not say which type its bytes are; "
                    "convert the array with `astype(numpy.float32)` before you save it"
                )
            inputs[name] = tensor.view(dtype)
        elif tensor.dtype.kind in "iuf":
            with np.errstate(all="ignore"):
                inputs[name] = tensor.astype(dtype)
            if not np.array_equal(_in_numpy_type(inputs[name]), tensor, equal_nan=True):
                raise InputError(
                    f"input {quoted(name)}: expected values that {narrow.name} holds exactly; "
                    f"round them first, with ml_dtypes.{dtype}"
                )
    return inputs


def input_paths(arguments: Sequence[str], input_names: Sequence[str]) -> list[Path]:
    """The files that `read_inputs` would read."""
    return [_split_argument(each, input_names)[1] for each in arguments]


def _narrow_type(dtype: np.dtype[Any]) -> EmulatedType | None:
    kind = type_of(dtype)
    is_narrow = kind not in (EmulatedType.FP16, EmulatedType.STRING)
    return kind if isinstance(kind, EmulatedType) and is_narrow else None


def _in_numpy_type(tensor: NDArray[Any]) -> NDArray[Any]:
    """The same values, in a type that a file holds without pickling."""
    if tensor.dtype.hasobject:
        return np.array(list(map(as_text, tensor.flat)), str).reshape(tensor.shape)
    narrow = _narrow_type(tensor.dtype)
    return tensor.astype(narrow.in_registers.numpy) if narrow else tensor


def check_writable(path: Path, count: int, sources: Sequence[Path] = ()) -> None:
    """Raise InputError unless this file can hold `count` outputs, and is none of the `sources`."""
    if path.suffix not in (".npz", ".npy"):
        raise InputError(f"cannot write {path}: the name must end in .npz or .npy")
    if path.suffix == ".npy" and count != 1:
        raise InputError(f"cannot write {count} outputs to {path}: use an .npz file")
    check_destination(path, sources)


def write_outputs(path: Path, outputs: Mapping[str, NDArray[Any]]) -> None:
    """Write every output to an .npz file, or the only one to an .npy file."""
    check_writable(path, len(outputs))
    if path.suffix == ".npz":
        # numpy.savez takes names as keywords, so it cannot store a tensor called "file".
        with output_file(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, tensor in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _in_numpy_type(tensor), allow_pickle=False)
    else:
        (tensor,) = outputs.values()
        with output_file(path) as file:
            np.save(file, _in_numpy_type(tensor), allow_pickle=False)


def describe(outputs: Mapping[str, NDArray[Any]]) -> str:
    """A line for each tensor, such as `logits: float32 [1,10] 0.25 -3.5 ...`."""
    return "\n".join(_describe_tensor(name, tensor) for name, tensor in outputs.items())


def to_json(outputs: Mapping[str, NDArray[Any]]) -> str:
    """A JSON object with the `dtype`, `shape` and flat `data` of each output, by name."""
    return json.dumps(
        {
            name: {
                "dtype": dtype_name(tensor.dtype),
                "shape": tensor.shape,
                "data": _json_values(tensor),
            }
            for name, tensor in outputs.items()
        }
    )


def _json_values(tensor: NDArray[Any]) -> list[object]:
    """JSON has no NaN or infinity, so those are strings, which NumPy and JavaScript both read."""
    if tensor.dtype.hasobject:
        return list(map(as_text, tensor.flat))
    return [x if math.isfinite(x) else json.dumps(x) for x in tensor.ravel().tolist()]


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.hasobject else dtype.name


def _describe_tensor(name: str, tensor: NDArray[Any]) -> str:
    first = _in_numpy_type(tensor.flat[:_VALUES_SHOWN])
    style = ".5g" if first.dtype.kind == "f" else ""
    values = [quoted(x) if isinstance(x, str) else format(x, style) for x in first.tolist()]
    if tensor.size > _VALUES_SHOWN:
        values.append("...")
    shape = ",".join(map(str, tensor.shape))
    return " ".join([f"{plain(name)}: {dtype_name(tensor.dtype)} [{shape}]", *values])


def _read_argument(argument: str, input_names: Sequence[str]) -> dict[str, NDArray[Any]]:
    name, path = _split_argument(argument, input_names)
    contents = _load(path)
    if isinstance(contents, dict):
        if name is not None:
            raise InputError(f'{path} names its own tensors: give it without "{name}="')
        return contents
    if name is not None:
        return {name: contents}
    if len(input_names) != 1:
        names = ", ".join(map(quoted, input_names)) or "no input"
        raise InputError(f"say which input {path} is, as NAME={path}: the model takes {names}")
    return {input_names[0]: contents}


def _split_argument(argument: str, input_names: Sequence[str]) -> tuple[str | None, Path]:
    """The name, if there is one, and the path. Either may itself hold an equals sign."""
    for name in sorted(input_names, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            return name, Path(argument.removeprefix(f"{name}="))
    name, equals, path = argument.partition("=")
    if equals and not Path(argument).exists():
        return name, Path(path)
    return None, Path(argument)


def _load(path: Path) -> NDArray[Any] | dict[str, NDArray[Any]]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)  # The path may be a pipe.
        if isinstance(loaded, np.ndarray):
            return _in_native_order(loaded)
        members = loaded.zip.namelist()  # By full name, or "a.npy" would read the tensor "a".
        return {name.removesuffix(".npy"): _in_native_order(loaded[name]) for name in members}
    except Exception as error:  # NumPy, zipfile and zlib raise a dozen kinds for a bad file.
        raise InputError(
            f"cannot read {path}: it is not a complete .npy or .npz file of numbers or text"
        ) from error


def _in_native_order(tensor: NDArray[Any]) -> NDArray[Any]:
    return tensor.astype(tensor.dtype.newbyteorder("="), copy=False)
