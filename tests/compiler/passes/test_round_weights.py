"""`--weights int8` and `int4`: the quantiser's error and size, and what a model then computes."""

import numpy as np
import pytest

from npu.compiler.ir.constants import lazy
from npu.compiler.ir.primitives import Contract
from npu.compiler.passes.quantisation.blocks import BLOCK, quantised
from npu.errors import ModelError
from npu.isa.encodings import CodeType
from npu.runtime.load import load_model
from tests.support.checkpoints import compile_folder, logits_of, write_checkpoint

KINDS = [CodeType.INT8, CodeType.UINT4]


def heavy_tailed(*shape):
    return np.random.default_rng(0).standard_t(4, shape).astype(np.float32)


def blocks_of(matrix):
    return matrix.reshape(-1, BLOCK, matrix.shape[1])


def block_errors(rounded, matrix):
    return blocks_of((rounded - matrix) ** 2).sum(1)


def test_int8_is_within_half_a_step_of_each_weight():
    matrix = heavy_tailed(128, 70)
    errors = blocks_of(np.abs(lazy.whole(quantised(matrix, CodeType.INT8)) - matrix))
    steps = np.abs(blocks_of(matrix)).max(1, keepdims=True) / 127
    assert (errors <= 0.501 * steps).all()


def test_int4_has_less_error_than_q4_0():
    matrix = heavy_tailed(256, 200)
    blocks = blocks_of(matrix)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1) / -8
    q4_0 = (np.rint(blocks / scales).clip(-8, 7) * scales).reshape(matrix.shape)
    ours = block_errors(lazy.whole(quantised(matrix, CodeType.UINT4)), matrix)
    theirs = block_errors(q4_0, matrix)
    assert (ours <= 1.001 * theirs).all()  # Our scales are rounded to FP16.
    assert ours.sum() < 0.95 * theirs.sum()


@pytest.mark.parametrize("kind", KINDS)
def test_any_box_is_the_same_in_either_order_of_the_file(kind):
    matrix = heavy_tailed(301, 500)
    by_row, by_column = (quantised(x, kind) for x in (matrix, np.asfortranarray(matrix)))
    expected, random = lazy.whole(by_row), np.random.default_rng(0)
    assert np.abs(expected - matrix).max() < np.abs(matrix).max() / 7
    for _ in range(20):
        box = tuple(slice(*sorted(random.choice(n + 1, 2, False).tolist())) for n in matrix.shape)
        np.testing.assert_array_equal(by_column[box], expected[box])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("weight", [0, 1e-42, 1e-20])
def test_a_block_too_small_for_a_scale_is_zero(kind, weight):
    assert not lazy.whole(quantised(np.full((64, 3), weight, np.float32), kind)).any()


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("weight", [np.nan, -np.inf, 1e30])
def test_a_weight_that_no_scale_can_hold_is_rejected(weights, weight, tmp_path):
    def spoil(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = weight
        return tensors

    with pytest.raises(ModelError, match=r'cannot quantise "layers\.1\.mlp"'):
        compile_folder(write_checkpoint(tmp_path, edit=spoil), weights=weights)


@pytest.mark.parametrize(("weights", "bits"), [(None, 16), ("int8", 8.5), ("int4", 4.5)])
def test_each_weight_takes_its_bits(weights, bits, tmp_path):
    graph = compile_folder(write_checkpoint(tmp_path), weights=weights).graph
    products = [node for node in graph.nodes if isinstance(node.op, Contract)]
    sizes = [8 * x.inputs[1].value.nbytes / (x.inputs[0].shape[-1] * x.shape[-1]) for x in products]
    assert sizes == [bits] * 8 + [max(bits, 8.5)]


def logits(folder, weights):
    compiled = compile_folder(folder, weights=weights)
    model = load_model(compiled, threads=1, executor="reference")
    return logits_of(model, compiled.decoder, list(range(5, 305, 25)), [11, 1])


def test_a_quantised_model_stays_near_the_original(tmp_path):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1, intermediate_size=75)
    exact = logits(folder, None)
    # A step is 1/127 or 1/8 of a block's peak, and the errors of five products add up.
    for weights, step in (("int8", 1 / 127), ("int4", 1 / 8)):
        assert 0 < np.abs(logits(folder, weights) - exact).max() < 4 * step * np.abs(exact).max()


def test_a_channel_of_small_weights_is_not_swamped(tmp_path):
    """The same function, with a factor moved from some of the weights to the norm before them."""

    def uneven(tensors):
        tensors["model.layers.0.post_attention_layernorm.weight"][::4] *= 8
        for name in ("gate", "up"):
            tensors[f"model.layers.0.mlp.{name}_proj.weight"][:, ::4] /= 8
        return tensors

    errors = []
    for edit in (None, uneven):
        folder = write_checkpoint(tmp_path, num_hidden_layers=1, edit=edit)
        errors.append(np.abs(logits(folder, "int4") - logits(folder, None)).mean())
    assert errors[1] < 1.1 * errors[0]


def test_a_large_gain_does_not_swamp_the_output_matrix(tmp_path):
    """As in GPT-2, a few huge activations meet small weights."""

    def with_outliers(tensors):
        tensors["transformer.ln_f.weight"][::16] *= 256
        tensors["transformer.wte.weight"][:, ::16] /= 256
        return tensors

    folder = write_checkpoint(tmp_path, "gpt2", n_layer=1, edit=with_outliers)
    exact = logits(folder, None)
    assert np.abs(logits(folder, "int8") - exact).max() < 0.1 * np.abs(exact).max()
