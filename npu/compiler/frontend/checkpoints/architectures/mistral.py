"""Mistral: Llama with a sliding window, in every layer unless `layer_types` says otherwise."""

from npu.compiler.decoding.step import Decoder
from npu.compiler.frontend.checkpoints.architectures import llama
from npu.compiler.frontend.checkpoints.config import Config, Heads, Length, Width, settings_of
from npu.compiler.frontend.checkpoints.weights import Weights
from npu.compiler.ir.graph import Graph


class _Settings(llama.FamilySettings, frozen=True):
    intermediate_size: Width = 14336
    num_key_value_heads: Heads | None = 8
    max_position_embeddings: Length = 131072
    sliding_window: Length | None = 4096
    layer_types: list[str] | None = None


def build(config: Config, weights: Weights) -> tuple[Graph, Decoder]:
    s = settings_of(config, _Settings)
    windows = (s.sliding_window,) * s.num_hidden_layers
    if s.layer_types is not None:
        windows = s.windows(s.sliding_window, s.layer_types)
    return llama.build_variant(config, weights, s, llama.Variant(windows))
