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

from npu.errors import InputError, plain, quoted
from npu.files import atomic_write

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


def check_writable(path: Path, count: int) -> None:
    """Raise InputError unless a file with this suffix can hold `count` outputs."""
    if path.suffix not in (".npz", ".npy"):
        raise InputError(f"cannot write {path}: the name must end in .npz or .npy")
    if path.suffix == ".npy" and count != 1:
        raise InputError(f"cannot write {count} outputs to {path}: use an .npz file")


def write_outputs(path: Path, outputs: Mapping[str, NDArray[Any]]) -> None:
    """Write every output to an .npz file, or the only one to an .npy file."""
    check_writable(path, len(outputs))
    if path.suffix == ".npz":
        # numpy.savez takes names as keywords, so it cannot store a tensor called "file".
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, tensor in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, tensor, allow_pickle=False)
    else:
        (tensor,) = outputs.values()
        with atomic_write(path) as file:
            np.save(file, tensor, allow_pickle=False)


def describe(outputs: Mapping[str, NDArray[Any]]) -> str:
    """A line for each tensor, such as `logits: float32 [1,10] 0.25 -3.5 ...`."""
    return "\n".join(_describe_tensor(name, tensor) for name, tensor in outputs.items())


def to_json(outputs: Mapping[str, NDArray[Any]]) -> str:
    """A JSON object with the `dtype`, `shape` and flat `data` of each output, by name."""
    return json.dumps(
        {
            name: {"dtype": str(tensor.dtype), "shape": tensor.shape, "data": _json_values(tensor)}
            for name, tensor in outputs.items()
        }
    )


def _json_values(tensor: NDArray[Any]) -> list[object]:
    """JSON has no NaN or infinity, so those are strings, which NumPy and JavaScript both read."""
    return [x if math.isfinite(x) else json.dumps(x) for x in tensor.ravel().tolist()]


def _describe_tensor(name: str, tensor: NDArray[Any]) -> str:
    style = ".5g" if tensor.dtype.kind == "f" else ""
    values = [format(value, style) for value in tensor.flat[:_VALUES_SHOWN].tolist()]
    if tensor.size > _VALUES_SHOWN:
        values.append("...")
    shape = ",".join(map(str, tensor.shape))
    return " ".join([f"{plain(name)}: {tensor.dtype} [{shape}]", *values])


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
            f"cannot read {path}: it is not a complete .npy or .npz file of numbers"
        ) from error


def _in_native_order(tensor: NDArray[Any]) -> NDArray[Any]:
    return tensor.astype(tensor.dtype.newbyteorder("="), copy=False)
