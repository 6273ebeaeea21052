"""Published models after ONNX Runtime's optimiser, quantiser or model builder."""

import numpy as np
import onnx
import pytest

import npu
from npu.compiler.compiled import CompiledModel
from npu.hardware.spec import STCP920
from npu.isa.looped.program import Attention, Product
from tests.support import fused_models, published
from tests.support.contrib_operators import assert_alike
from tests.support.fused_models import smollm_path, smollm_prompt, smollm_step
from tests.support.onnx_models import TOLERANCE, oracle, oracle_session, relative_error
from tests.support.quantisers import INT8_MARGIN, int8_oracle

pytestmark = [pytest.mark.model, pytest.mark.large]

BATCHES = published.SENTENCES, published.SENTENCES[2:3]


def products_of(compiled):
    heads = [type(loop.head) for loop in compiled.lower_looped(None, STCP920).loops]
    return heads.count(Attention), heads.count(Product)


def operators_in(path):
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("o1", {"Softmax"}),
        ("o2", {"Attention", "SkipLayerNormalization", "BiasGelu"}),
        ("o3", {"Attention", "FastGelu"}),
        ("fused", {"Attention", "EmbedLayerNormalization"}),
        ("multi_head", {"MultiHeadAttention"}),
    ],
)
def test_optimised_minilm_has_the_plain_files_kernels_and_onnx_runtimes_results(name, operators):
    path = fused_models.path_of(f"minilm_{name}")
    assert operators <= operators_in(path)
    compiled = npu.compile(path)
    assert products_of(compiled) == products_of(npu.compile(published.minilm_path())) == (6, 36)
    session = npu.InferenceSession(compiled)
    for feeds in map(published.minilm_inputs, BATCHES):
        outputs, expected = session.run(None, feeds), oracle(path, feeds)
        print(f"{name}: {relative_error(outputs[0], expected[0]):.1e}")
        assert_alike(outputs, expected, TOLERANCE["fp32"])


def test_minilm_optimised_in_fp16_is_no_further_from_fp32_than_in_onnx_runtime():
    """ONNX Runtime rounds to FP16 between fused operators, and the card does not."""
    path, feeds = fused_models.path_of("minilm_o4"), published.minilm_inputs()
    (exact,) = oracle(fused_models.path_of("minilm_o3"), feeds)
    (ours,), (theirs,) = npu.InferenceSession(path).run(None, feeds), oracle(path, feeds)
    print(f"o4: {relative_error(ours, theirs):.1e}")
    assert relative_error(ours, theirs) <= TOLERANCE["fp16"]
    assert np.abs(ours - exact).max() <= np.abs(theirs - exact).max()


def test_quantised_fused_minilm_is_as_near_to_fp32_as_in_onnx_runtime():
    path, feeds = fused_models.path_of("minilm_fused_int8"), published.minilm_inputs()
    assert "QAttention" in operators_in(path)
    (exact,) = oracle(published.minilm_path(), feeds)
    outputs = *npu.InferenceSession(path).run(None, feeds), *int8_oracle(path, feeds)
    ours, theirs = (relative_error(each, exact) for each in outputs)
    print(f"int8: {ours:.4f}, and ONNX Runtime {theirs:.4f}")
    assert ours <= INT8_MARGIN * theirs


def decoded(session, feeds, tokens=(None,) * 8):
    """The logits of each step. Given `tokens`, it continues with those."""
    steps = []
    for each in tokens:
        logits, feeds = smollm_step(session, feeds, each)
        steps.append(logits)
    return np.stack(steps)


def test_smollm_decodes_as_in_onnx_runtime_with_one_program(monkeypatch):
    path = smollm_path("fp32")
    session, peer = npu.InferenceSession(path), oracle_session(path)
    for name in ("lower", "lower_looped"):
        monkeypatch.delattr(CompiledModel, name)
    for sentences, room in ((BATCHES[1], 0), (BATCHES[0], 0), (BATCHES[0][:2], 40)):
        feeds = smollm_prompt(sentences, room)
        logits, expected = decoded(session, feeds), decoded(peer, feeds)
        print(f"smollm fp32: {relative_error(logits, expected):.1e}")
        assert_alike(logits, expected, TOLERANCE["fp32"])


def test_smollm_in_int4_with_float_activations_decodes_as_in_onnx_runtime():
    model, feeds = onnx.load(smollm_path("int4")), smollm_prompt(published.SENTENCES)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    sessions = npu.InferenceSession(model), oracle_session(model)
    assert_alike(*(decoded(each, feeds) for each in sessions), TOLERANCE["fp32"])


def test_smollm_in_int4_is_as_near_to_fp32_as_in_onnx_runtime():
    """The builder's file has its activations quantised dynamically."""
    path, feeds = smollm_path("int4"), smollm_prompt(published.SENTENCES)
    exact = decoded(oracle_session(smollm_path("fp32")), feeds)
    sessions = npu.InferenceSession(path), oracle_session(path)
    ours, theirs = (relative_error(decoded(x, feeds, exact.argmax(-1)), exact) for x in sessions)
    print(f"smollm int4: {ours:.4f}, and ONNX Runtime {theirs:.4f}")
    assert ours <= INT8_MARGIN * theirs
