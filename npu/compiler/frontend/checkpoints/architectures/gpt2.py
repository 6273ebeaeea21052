"""GPT-2: layer norms, learned positions, and matrices that are stored as (inputs, outputs)."""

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
from npu.compiler.frontend.checkpoints.weights import Weights, constant
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node

# transformers takes these names too, and prefers them.
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class _Settings(configs.Settings, frozen=True):
    vocab_size: Vocabulary = 50257
    n_positions: Length = 1024
    n_embd: Width = 768
    n_layer: Layers = 12
    n_head: Heads = 12
    n_inner: Width | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: configs.Epsilon = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        if self.n_embd % self.n_head:
            raise ValueError("n_embd must be a multiple of n_head")


def build(config: Config, weights: Weights) -> tuple[Graph, Decoder]:
    renamed = {name: config[alias] for alias, name in _ALIASES.items() if alias in config}
    s = configs.settings_of({**config, **renamed}, _Settings)
    configs.require_neutral(config, dict.fromkeys(["sliding_window", "rope_scaling"]))
    width, size, inner = s.n_embd, s.n_embd // s.n_head, s.n_inner or 4 * s.n_embd
    step = StepBuilder(s.n_layer, s.n_head, size)
    activation = layers.activation("activation_function", s.activation_function)

    def project(b: Builder, name: str, x: Node, inputs: int, outputs: int) -> Node:
        matrix = weights.take(f"{b.origin}.{name}.weight", inputs, outputs)
        return layers.product(b, x, matrix, weights.vector(f"{b.origin}.{name}.bias", outputs))

    def attention(b: Builder, layer: int, x: Node) -> Node:
        qkv = project(b, "c_attn", x, width, 3 * width)
        qkv = b.reshape(qkv, (*x.shape[:2], 3 * s.n_head, size))
        query, key, value = (b.slice(qkv, 2, part * s.n_head, s.n_head) for part in range(3))
        scale = size**-0.5 if s.scale_attn_weights else 1.0
        scale /= layer + 1 if s.scale_attn_by_inverse_layer_idx else 1
        mixed = b.reshape(step.attend(b, layer, query, key, value, scale), x.shape)
        return project(b, "c_proj", mixed, width, width)

    def mlp(b: Builder, x: Node) -> Node:
        return project(
            b, "c_proj", activation(b, project(b, "c_fc", x, width, inner)), inner, width
        )

    def norm(name: str, x: Node) -> Node:
        return layers.layer_norm(weights, name, x, s.layer_norm_epsilon)

    weights.skip(r"h\.\d+\.attn\.(masked_)?bias")
    table, head = layers.token_embeddings(
        weights, "wte", s.vocab_size, width, s.tie_word_embeddings
    )
    b, places = Builder("wpe"), constant(weights.take("wpe.weight", s.n_positions, width), "wpe")
    x = layers.look_up(Builder("wte"), table, step.tokens)
    x = b.add(x, layers.look_up(b, places, step.positions))
    for layer in range(s.n_layer):
        b = Builder(f"h.{layer}.attn")
        x = b.add(attention(b, layer, norm(f"h.{layer}.ln_1", x)), x)
        b = Builder(f"h.{layer}.mlp")
        x = b.add(mlp(b, norm(f"h.{layer}.ln_2", x)), x)
    x = norm("ln_f", step.logit_rows(Builder("ln_f"), x))
    return step.finish(layers.logits(x, head), s.n_positions)
