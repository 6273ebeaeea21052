"""Reads the modules of sentence-transformers that come after the transformer."""

from dataclasses import dataclass

import msgspec
import numpy as np

from npu.compiler.frontend.checkpoints.safetensors import read_shards
from npu.compiler.ir.constants.lazy import whole
from npu.errors import ModelError, quoted
from npu.isa.dtypes import Array
from npu.runtime.loading.task_files import MODULES, Module, parse_modules
from npu.tasks.text.head import DENSE_ACTIVATIONS, Dense
from npu.tokenising.model_files import Files, json_object, parsed

# By the name of each mode: its flag in older files, and its name in the head. In the flags' order.
POOLING_MODES = {
    "cls": ("cls_token", "cls"),
    "max": ("max_tokens", "max"),
    "mean": ("mean_tokens", "mean"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", "mean_sqrt_len"),
    "weightedmean": ("weightedmean_tokens", "weighted_mean"),
    "lasttoken": ("lasttoken", "last_token"),
}
_ROW = "sentence_embedding"


@dataclass(frozen=True)
class Modules:
    pooling: tuple[str, ...] = ()  # Of POOLING_MODES.
    include_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    normalise: bool = False


class _Pooling(msgspec.Struct):
    pooling_mode: str | tuple[str, ...] = ()
    include_prompt: bool = True


class _Dense(msgspec.Struct):
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: str = _ROW
    module_output_name: str | None = None


@dataclass
class _Held:
    """A file in memory, as a shard of a checkpoint."""

    label: str
    size_bytes: int
    data: bytes

    def read(self, start: int, stop: int) -> Array:
        return np.frombuffer(self.data[start:stop], np.uint8)


def read_modules(files: Files) -> Modules:
    listed = parse_modules(files[MODULES])
    dense = [each for each in listed if each.kind == "Dense"]
    pooling = [each for each in listed if each.kind == "Pooling"][:1]
    order = ["Transformer", *(each.kind for each in pooling + dense), "Normalize"]
    for number, each in enumerate(listed):
        if order[number : number + 1] != [each.kind]:
            raise ModelError(
                f"{MODULES}: module {number}, {quoted(each.type)}, is not supported there; "
                "expected Transformer, then any of Pooling, Dense and Normalize, in that order"
            )
    if listed and listed[0].path not in ("", "."):
        raise ModelError(f"{MODULES}: its Transformer is in {quoted(listed[0].path)}; serve that")
    modes, include_prompt = _pooling(files, pooling[0]) if pooling else ((), True)
    layers = tuple(_dense(files, each) for each in dense)
    return Modules(modes, include_prompt, layers, len(listed) == len(order))


def torch_function(path: str) -> str:
    """Such as "tanh" for `torch.nn.modules.activation.Tanh`. Another package's keeps its path."""
    return path.rpartition(".")[2].lower() if path.startswith("torch.") else path


def _present(files: Files, name: str) -> str:
    if name not in files:
        raise ModelError(f"it has no {quoted(name)}, which {MODULES} calls for")
    return name


def _pooling(files: Files, module: Module) -> tuple[tuple[str, ...], bool]:
    name = _present(files, module.config_name)
    config, flags = parsed(files, name, _Pooling), json_object(files, name)
    flagged = tuple(
        x for x, (flag, _) in POOLING_MODES.items() if flags.get(f"pooling_mode_{flag}")
    )
    named = config.pooling_mode
    modes = (named,) if isinstance(named, str) else named or flagged or ("mean",)
    if not set(modes) <= POOLING_MODES.keys() or len(set(modes)) < len(modes):
        expected = ", ".join(POOLING_MODES)
        raise ModelError(f"{name}: expected some of {expected}, got {quoted(', '.join(modes))}")
    return modes, config.include_prompt


def _dense(files: Files, module: Module) -> Dense:
    config = parsed(files, name := _present(files, module.config_name), _Dense)
    if (activation := torch_function(config.activation_function)) not in DENSE_ACTIVATIONS:
        raise ModelError(f"{name}: {quoted(config.activation_function)} is not supported")
    if config.use_residual:
        raise ModelError(f"{name}: use_residual is not supported")
    if {config.module_input_name, config.module_output_name or _ROW} != {_ROW}:
        raise ModelError(f"{name}: only a module from {_ROW} to {_ROW} is supported")
    data = files[_present(files, module.weights_name)]
    tensors = read_shards([_Held(module.weights_name, len(data), data)])

    def tensor(part: str) -> Array:
        if part not in tensors:
            raise ModelError(f"{module.weights_name} has no tensor {quoted(part)}")
        return whole(tensors[part].elements()).astype(np.float32)

    return Dense(
        tensor("linear.weight"), tensor("linear.bias") if config.bias else None, activation
    )
