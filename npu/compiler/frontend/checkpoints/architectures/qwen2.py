"""Qwen 2 and 2.5: Llama with biased queries, keys and values, and windows in its later layers."""

from npu.compiler.decoding.step import Decoder
from npu.compiler.frontend.checkpoints.architectures import llama
from npu.compiler.frontend.checkpoints.config import (
    Config,
    Heads,
    Length,
    Vocabulary,
    Width,
    settings_of,
)
from npu.compiler.frontend.checkpoints.weights import Weights
from npu.compiler.ir.graph import Graph


class QwenSettings(llama.FamilySettings, frozen=True):
    vocab_size: Vocabulary = 151936
    intermediate_size: Width = 22016
    num_key_value_heads: Heads | None = 32
    max_position_embeddings: Length = 32768
    use_sliding_window: bool = False
    sliding_window: Length | None = 4096
    max_window_layers: int = 28  # Despite its name, the first layer that has a window.
    layer_types: list[str] | None = None

    @property
    def layer_windows(self) -> tuple[int | None, ...]:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types is not None:
            return self.windows(window, self.layer_types)
        layers = range(self.num_hidden_layers)
        return tuple(window if each >= self.max_window_layers else None for each in layers)


def build(config: Config, weights: Weights) -> tuple[Graph, Decoder]:
    s = settings_of(config, QwenSettings)
    return llama.build_variant(config, weights, s, llama.Variant(s.layer_windows, qkv_bias=True))
