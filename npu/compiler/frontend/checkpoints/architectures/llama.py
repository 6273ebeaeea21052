"""Llama and SmolLM: RMS norms, rotary embeddings, grouped-query attention and a gated MLP."""

from dataclasses import dataclass

import numpy as np

from npu.compiler.decoding.builder import StepBuilder
from npu.compiler.decoding.step import Decoder
from npu.compiler.frontend.checkpoints import config as configs
from npu.compiler.frontend.checkpoints import layers
from npu.compiler.frontend.checkpoints.config import (
    Config,
    Heads,
    Layers,
    Length,
    Vocabulary,
    Width,
)
from npu.compiler.frontend.checkpoints.rotary import Rotary
from npu.compiler.frontend.checkpoints.weights import Weights
from npu.compiler.frontend.ops.normalisation import rms_normalised
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.isa.dtypes import DType


class FamilySettings(configs.Settings, frozen=True):
    """What Llama's relatives have too, some with other defaults."""

    vocab_size: Vocabulary = 32000
    hidden_size: Width = 4096
    intermediate_size: Width = 11008
    num_hidden_layers: Layers = 32
    num_attention_heads: Heads = 32
    num_key_value_heads: Heads | None = None
    head_dim: Width | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Length = 2048
    rms_norm_eps: configs.Epsilon = 1e-6
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if not self.head_size:
            raise ValueError("num_attention_heads must be at most hidden_size")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def windows(self, window: int | None, layer_types: list[str]) -> tuple[int | None, ...]:
        """Each layer's sliding window, or None if it attends to the whole sequence."""
        if len(layer_types) != self.num_hidden_layers:
            raise configs.unsupported("layer_types", layer_types, "it needs one for each layer")
        known = ["full_attention", "sliding_attention"] if window else ["full_attention"]
        chosen = (configs.choice("layer_types", each, known) for each in layer_types)
        return tuple(window if each == "sliding_attention" else None for each in chosen)


@dataclass(frozen=True)
class Variant:
    """How a relative differs. With `head_norms`, each query and key has an RMS norm."""

    windows: tuple[int | None, ...]
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False


class _Settings(FamilySettings, frozen=True):
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: list[str] | None = None


def build(config: Config, weights: Weights) -> tuple[Graph, Decoder]:
    s = configs.settings_of(config, _Settings)
    configs.require_neutral(config, {"sliding_window": None})
    windows = s.windows(None, s.layer_types or ["full_attention"] * s.num_hidden_layers)
    variant = Variant(windows, s.attention_bias, s.attention_bias, s.mlp_bias)
    return build_variant(config, weights, s, variant)


def build_variant(
    config: Config, weights: Weights, s: FamilySettings, variant: Variant
) -> tuple[Graph, Decoder]:
    step = StepBuilder(s.num_hidden_layers, s.kv_heads, s.head_size)
    rotary = Rotary.of(config, step.positions, s.head_size, s.max_position_embeddings)
    activation = layers.activation("hidden_act", s.hidden_act)
    heads, kv_heads, size = s.num_attention_heads, s.kv_heads, s.head_size

    def attention(b: Builder, layer: int, x: Node) -> Node:
        counts = {"q": heads, "k": kv_heads, "v": kv_heads}
        widths = {f"{b.origin}.{part}_proj": count * size for part, count in counts.items()}
        qkv = layers.linear(b, weights, x, widths, variant.qkv_bias)
        qkv = b.reshape(qkv, (*x.shape[:2], heads + 2 * kv_heads, size))
        qk, value = (
            b.slice(qkv, 2, 0, heads + kv_heads),
            b.slice(qkv, 2, heads + kv_heads, kv_heads),
        )
        if variant.head_norms:
            scales = [weights.vector(f"{b.origin}.{part}_norm.weight", size) for part in "qk"]
            scale = b.constant(np.repeat(scales, (heads, kv_heads), 0), DType.FP32)
            qk = rms_normalised(b, qk, scale, [3], s.rms_norm_eps)[0]
        qk = rotary.rotate(b, qk)
        query, key = b.slice(qk, 2, 0, heads), b.slice(qk, 2, heads, kv_heads)
        mixed = step.attend(b, layer, query, key, value, size**-0.5, variant.windows[layer])
        mixed = b.reshape(mixed, (*x.shape[:2], heads * size))
        output = {f"{b.origin}.o_proj": s.hidden_size}
        return layers.linear(b, weights, mixed, output, variant.output_bias)

    def mlp(b: Builder, x: Node) -> Node:
        inner = s.intermediate_size
        widths = {f"{b.origin}.gate_proj": inner, f"{b.origin}.up_proj": inner}
        both = layers.linear(b, weights, x, widths, variant.mlp_bias)
        gated = b.mul(activation(b, b.slice(both, 2, 0, inner)), b.slice(both, 2, inner, inner))
        output = {f"{b.origin}.down_proj": s.hidden_size}
        return layers.linear(b, weights, gated, output, variant.mlp_bias)

    def norm(name: str, x: Node) -> Node:
        return layers.rms_norm(weights, name, x, s.rms_norm_eps)

    weights.skip(r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq")
    table, head = layers.token_embeddings(
        weights, "embed_tokens", s.vocab_size, s.hidden_size, s.tie_word_embeddings
    )
    x = layers.look_up(Builder("embed_tokens"), table, step.tokens)
    for layer in range(s.num_hidden_layers):
        b = Builder(f"layers.{layer}.self_attn")
        x = b.add(attention(b, layer, norm(f"layers.{layer}.input_layernorm", x)), x)
        b = Builder(f"layers.{layer}.mlp")
        x = b.add(mlp(b, norm(f"layers.{layer}.post_attention_layernorm", x)), x)
    x = norm("norm", step.logit_rows(Builder("norm"), x))
    return step.finish(layers.logits(x, head), rotary.context_length)
