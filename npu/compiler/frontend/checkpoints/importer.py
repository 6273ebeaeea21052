"""Chooses a checkpoint's architecture, and has it build the step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from npu.compiler.decoding.step import Decoder
from npu.compiler.frontend.checkpoints import config as configs
from npu.compiler.frontend.checkpoints.architectures import gpt2, llama, mistral, qwen2, qwen3
from npu.compiler.frontend.checkpoints.safetensors import Shard, read_shards
from npu.compiler.frontend.checkpoints.weights import Weights
from npu.compiler.ir.graph import Graph
from npu.errors import ModelError


class Architecture(NamedTuple):
    """`class_name` is transformers' class, and `prefix` starts the names of its base's tensors."""

    class_name: str
    prefix: str
    build: Callable[[configs.Config, Weights], tuple[Graph, Decoder]]


ARCHITECTURES = {
    "gpt2": Architecture("GPT2LMHeadModel", "transformer.", gpt2.build),
    "llama": Architecture("LlamaForCausalLM", "model.", llama.build),
    "mistral": Architecture("MistralForCausalLM", "model.", mistral.build),
    "qwen2": Architecture("Qwen2ForCausalLM", "model.", qwen2.build),
    "qwen3": Architecture("Qwen3ForCausalLM", "model.", qwen3.build),
}


def architecture_of(config: configs.Config) -> Architecture:
    if "model_type" not in config:
        raise ModelError("config.json has no model_type")
    found = ARCHITECTURES[configs.choice("model_type", config["model_type"], ARCHITECTURES)]
    classes = config.get("architectures") or [found.class_name]
    if not isinstance(classes, list) or found.class_name.lower() not in map(_lower, classes):
        remedy = f"only {found.class_name} generates text, so export others to ONNX"
        raise configs.unsupported("architectures", classes, remedy)
    configs.check_supported(config)
    return found


def _lower(name: object) -> str | None:
    """The first conversions of Llama say LLaMAForCausalLM."""
    return name.lower() if isinstance(name, str) else None


def import_checkpoint(config_json: bytes, shards: Sequence[Shard]) -> tuple[Graph, Decoder]:
    """Its matrices are lazy, so the graph is of use only while the shards are open."""
    config = configs.parse_config(config_json)
    architecture = architecture_of(config)
    weights = Weights(read_shards(shards), architecture.prefix)
    step = architecture.build(config, weights)
    weights.check_all_taken()
    return step
