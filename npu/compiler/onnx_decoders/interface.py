"""The names and sizes of an ONNX decoder's tensors, from its graph and its settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Annotated, NamedTuple, TypeVar

import msgspec
import onnx

from npu.compiler.frontend.checkpoints.config import MAX_LAYERS, Length, Width
from npu.compiler.frontend.inputs import declared_axes, fed_inputs
from npu.errors import ModelError, plain, quoted

CONFIG, GENAI_CONFIG = "config.json", "genai_config.json"
# The inputs that have one value in every step. With 0, a graph gives all its logits.
CONSTANT_INPUTS = {"use_cache_branch": True, "num_logits_to_keep": 0, "logits_to_keep": 0}
MAX_KV_HEADS, MAX_HEAD_SIZE = 256, 1024

_Name = Annotated[str, msgspec.Meta(max_length=1024)]
_T = TypeVar("_T")


class _Inputs(msgspec.Struct, frozen=True):
    input_ids: _Name = "input_ids"
    attention_mask: _Name = "attention_mask"
    position_ids: _Name = "position_ids"
    past_key_names: _Name = "past_key_values.%d.key"
    past_value_names: _Name = "past_key_values.%d.value"


class _Outputs(msgspec.Struct, frozen=True):
    logits: _Name = "logits"
    present_key_names: _Name = "present.%d.key"
    present_value_names: _Name = "present.%d.value"


class _Decoder(msgspec.Struct, frozen=True):
    filename: _Name = ""
    head_size: Width | None = None
    num_key_value_heads: Width | None = None
    inputs: _Inputs = _Inputs()
    outputs: _Outputs = _Outputs()


class _Model(msgspec.Struct, frozen=True):
    context_length: Length | None = None
    decoder: _Decoder = _Decoder()
    encoder: msgspec.Raw = msgspec.Raw()


class _Genai(msgspec.Struct, frozen=True):
    """Its defaults are optimum's conventions."""

    model: _Model = _Model()


class _Config(msgspec.Struct, frozen=True):
    max_position_embeddings: Length | None = None
    n_positions: Length | None = None
    head_dim: Width | None = None
    hidden_size: Width | None = None
    num_attention_heads: Width | None = None
    num_key_value_heads: Width | None = None


class Layer(NamedTuple):
    """Each is the names of the keys and the values."""

    past: tuple[str, str]
    present: tuple[str, str]


@dataclass(frozen=True)
class Interface:
    """`mask` and `positions` are the names that those inputs would have. A graph may lack them."""

    tokens: str
    mask: str
    positions: str
    logits: str
    layers: tuple[Layer, ...]
    kv_heads: int
    head_size: int
    context_length: int


def named_file(genai_config: bytes) -> str:
    """The decoder's file, if genai_config.json names it."""
    model = _settings({GENAI_CONFIG: genai_config}, GENAI_CONFIG, _Genai).model
    if model.encoder:
        raise ModelError(f"{GENAI_CONFIG} describes an encoder-decoder, which is not supported")
    return model.decoder.filename


def is_decoder(graph: onnx.GraphProto) -> bool:
    """Whether it has logits and a KV cache, by their usual names."""
    has_past = any(str(each.name).startswith("past_key_values.") for each in graph.input)
    return has_past and any(each.name == _Outputs().logits for each in graph.output)


def interface_of(graph: onnx.GraphProto, files: Mapping[str, bytes]) -> Interface:
    genai, config = _settings(files, GENAI_CONFIG, _Genai).model, _settings(files, CONFIG, _Config)
    inputs, outputs = genai.decoder.inputs, genai.decoder.outputs
    names = dict.fromkeys(each.name for each in fed_inputs(graph))
    layers = _layers(names, inputs, outputs)
    pasts = [name for layer in layers for name in layer.past]
    by_token = (inputs.input_ids, inputs.attention_mask, inputs.position_ids)
    known = {*by_token, *pasts, *CONSTANT_INPUTS}
    if others := [name for name in names if name not in known]:
        if any("encoder" in str(name) for name in others):
            raise ModelError("it is the decoder of an encoder-decoder, which is not supported")
        raise ModelError(f"its input {quoted(others[0])} is not one of a text decoder")
    for name in (inputs.input_ids, *(pasts or [inputs.past_key_names.replace("%d", "0")])):
        if name not in names:
            raise ModelError(f"it has no input {quoted(name)}")

    axes = declared_axes(graph)
    for name in filter(axes.__contains__, (*by_token, *pasts)):
        is_past = name not in by_token
        free = axes[name][::2] if is_past else axes[name]
        if len(axes[name]) != (4 if is_past else 2) or any(isinstance(x, int) for x in free):
            wanted = "[batch, heads, past, head size]" if is_past else "[batch, sequence]"
            raise ModelError(
                f"its input {quoted(name)} must be {wanted} for any batch and length, not "
                f"{plain(str(list(axes[name])))}; export it again with a current optimum"
            )

    def size(axis: int, what: str, most: int, *configured: int | None) -> int:
        found = {x for name in pasts if name in axes and isinstance(x := axes[name][axis], int)}
        if len(found) > 1:
            raise ModelError(f"its layers differ in their {what}, which is not supported")
        if not 0 < (value := next(filter(None, (*found, *configured)), 0)) <= most:
            raise ModelError(f"its {what} must be 1 to {most}, in its inputs or its settings")
        return value

    heads, width = config.num_attention_heads, config.hidden_size
    kv_heads = (genai.decoder.num_key_value_heads, config.num_key_value_heads, heads)
    head_size = (genai.decoder.head_size, config.head_dim, heads and width and width // heads)
    length = genai.context_length or config.max_position_embeddings or config.n_positions
    if not length:
        raise ModelError(f"its context length is unknown; set max_position_embeddings in {CONFIG}")
    return Interface(
        *by_token,
        outputs.logits,
        layers,
        size(1, "number of KV heads", MAX_KV_HEADS, *kv_heads),
        size(3, "head size", MAX_HEAD_SIZE, *head_size),
        length,
    )


def _layers(names: Mapping[str, None], inputs: _Inputs, outputs: _Outputs) -> tuple[Layer, ...]:
    def numbered(number: int, key: str, value: str) -> tuple[str, str]:
        return key.replace("%d", str(number)), value.replace("%d", str(number))

    every = (
        Layer(
            numbered(number, inputs.past_key_names, inputs.past_value_names),
            numbered(number, outputs.present_key_names, outputs.present_value_names),
        )
        for number in range(MAX_LAYERS + 1)
    )
    layers = tuple(takewhile(lambda layer: layer.past[0] in names, every))
    if len(layers) > MAX_LAYERS:
        raise ModelError(f"it has over {MAX_LAYERS} layers")
    return layers


def _settings(files: Mapping[str, bytes], name: str, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(files.get(name, b"{}"), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ModelError(f"cannot read {name}: {plain(str(error))}") from None
