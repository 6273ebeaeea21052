"""A checkpoint's `config.json`. An architecture declares what it reads as a `Settings` struct."""

import json
from collections.abc import Collection, Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from npu.errors import ModelError, plain
from npu.hardware.spec import MIB, format_size

MAX_CONFIG_BYTES = MIB
MAX_LAYERS = 512
MAX_HEADS = 512
MAX_WIDTH = 1 << 18
MAX_VOCABULARY = 1 << 22
MAX_CONTEXT_LENGTH = 1 << 24  # FP32 holds every position up to this.
_MAX_SHOWN_CHARACTERS = 80

Layers = Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
Heads = Annotated[int, msgspec.Meta(ge=1, le=MAX_HEADS)]
Width = Annotated[int, msgspec.Meta(ge=1, le=MAX_WIDTH)]
Vocabulary = Annotated[int, msgspec.Meta(ge=1, le=MAX_VOCABULARY)]
Length = Annotated[int, msgspec.Meta(ge=1, le=MAX_CONTEXT_LENGTH)]
Epsilon = Annotated[float, msgspec.Meta(ge=0, le=1)]

Config = Mapping[str, Any]

# What changes a model's arithmetic, in transformers or in the code that such a checkpoint was
# trained with, each with the value that changes nothing. Null changes nothing either.
_UNSUPPORTED: dict[str, object] = {
    "add_cross_attention": False,
    "alibi": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "compression_config": None,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layers": None,
    "num_experts": 0,
    "num_kv_shared_layers": 0,
    "num_local_experts": 0,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "pruned_heads": {},
    "quantization": None,
    "quantization_config": None,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "transformers_weights": None,
    "use_mrope": False,
}


class Settings(msgspec.Struct, frozen=True):
    """Its fields have the names and the defaults of transformers. Other keys are passed over."""


_S = TypeVar("_S", bound=Settings)


def parse_config(data: bytes) -> Config:
    if len(data) > MAX_CONFIG_BYTES:
        raise ModelError(f"config.json is over {format_size(MAX_CONFIG_BYTES)}")
    try:
        config = json.loads(data)  # Unlike msgspec, it takes a BOM, and Python's Infinity.
    except (ValueError, RecursionError) as error:
        raise ModelError(f"config.json is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ModelError("config.json must hold a JSON object")
    # A key with half a surrogate pair is no setting, and msgspec could not compare it.
    return {key: value for key, value in config.items() if key.isprintable()}


def check_supported(config: Config) -> None:
    require_neutral(config, _UNSUPPORTED)
    classes = config.get("auto_map")
    if isinstance(classes, dict) and classes.keys() & {"AutoModel", "AutoModelForCausalLM"}:
        raise unsupported("auto_map", classes, "a checkpoint's own code is never run")


def require_neutral(config: Config, neutral: Mapping[str, object]) -> None:
    """Reject each of these settings, unless it is absent, null or has this value."""
    for name, value in neutral.items():
        if config.get(name) not in (None, value):
            remedy = "use the original checkpoint, and quantise it with `--weights int8` or `int4`"
            raise unsupported(name, config[name], remedy if name.startswith("quantiz") else "")


def settings_of(config: Config, kind: type[_S], within: str = "") -> _S:
    """`within` names the object, if it is not the whole file."""
    try:
        return msgspec.convert(config, kind)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        problem = plain(str(error).replace("$.", ""))
        raise ModelError(f"config.json: {within}{': ' * bool(within)}{problem}") from None


def choice(name: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise unsupported(name, value, f"it may be {', '.join(known)}")
    return value


def unsupported(name: str, value: object, remedy: str = "") -> ModelError:
    if isinstance(value, dict):
        shown = ""
    else:
        text = json.dumps(value)
        shown = f" {text[:_MAX_SHOWN_CHARACTERS]}{'...' * (len(text) > _MAX_SHOWN_CHARACTERS)}"
    return ModelError(f"config.json: {name}{shown} is not supported{'; ' * bool(remedy)}{remedy}")
