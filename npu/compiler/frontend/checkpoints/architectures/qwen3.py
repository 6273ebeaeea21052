"""Qwen 3: Qwen 2 with an RMS norm of each query and key, and no biases by default."""

from npu.compiler.decoding.step import Decoder
from npu.compiler.frontend.checkpoints.architectures import llama, qwen2
from npu.compiler.frontend.checkpoints.config import Config, Width, settings_of
from npu.compiler.frontend.checkpoints.weights import Weights
from npu.compiler.ir.graph import Graph


class _Settings(qwen2.QwenSettings, frozen=True):
    head_dim: Width = 128
    attention_bias: bool = False


def build(config: Config, weights: Weights) -> tuple[Graph, Decoder]:
    s = settings_of(config, _Settings)
    variant = llama.Variant(s.layer_windows, s.attention_bias, s.attention_bias, head_norms=True)
    return llama.build_variant(config, weights, s, variant)
