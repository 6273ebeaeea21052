"""The whole stack on random graphs: against ONNX Runtime, and each executor against the other."""

from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.compiler.options import LEVELS
from npu.hardware.spec import KIB, STCP920
from npu.isa.instructions import Vector
from npu.isa.tile import Space
from npu.runtime.signature import Signature
from tests.onnx_models import assert_close, oracle
from tests.random_graphs import RandomGraph

TINY_CARD = replace(
    STCP920, llb_bytes=256 * KIB, l1_data_bytes=8 * KIB, l1_weight_bytes=4 * KIB, im_bytes=2 * KIB
)


def check(graph, precision):
    def run(**options):
        return npu.InferenceSession(graph.model, precision, **options).run(None, graph.feeds)

    expected = oracle(graph.model, graph.feeds)
    jit, reference = run(threads=1), run(executor="reference")
    assert_close(jit, expected, precision)
    assert_close(reference, expected, precision)
    assert_close(jit, reference, precision)
    for one, two in zip(jit, run(threads=2), strict=True):
        assert one.tobytes() == two.tobytes()


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("seed", range(80))
def test_awkward_sizes(seed, precision):
    check(RandomGraph(seed), precision)


@pytest.mark.parametrize("seed", range(100, 140))
def test_a_card_with_tiny_memories(seed, use_card):
    use_card(TINY_CARD)
    check(RandomGraph(seed), "fp32" if seed % 2 else "fp16")


@pytest.mark.parametrize(
    ("seed", "shape", "larger_than_bytes"),
    [
        (200, [1, 67, 101, 103], STCP920.l1_bytes),
        (201, [700_001], STCP920.l1_bytes),
        (202, [3, 250_007], STCP920.l1_bytes),
        (203, [2, 31, 263, 269], STCP920.llb_bytes),
        (204, [2053, 2063], STCP920.llb_bytes),
        (205, [4_200_013], STCP920.llb_bytes),
    ],
)
def test_tensors_larger_than_l1_and_llb(seed, shape, larger_than_bytes):
    assert np.prod(shape) * np.float16().itemsize > larger_than_bytes
    check(RandomGraph(seed, shape, max_elements=2 * np.prod(shape)), "fp16")


# On this one, even small tensors are worth keeping in L1.
SLOW_LLB_CARD = replace(TINY_CARD, llb_bytes_per_cycle=1, ddr_gb_per_s=1)
IMAGE_LAYERS = ("convolution", "convolution", "pool", "activation", "skip", "batch_norm")
TOKEN_LAYERS = ("matmul", "activation", "layer_norm", "softmax", "skip", "broadcast")


def scheduled_at_every_level(graph, precision, spec):
    """The programs, once each has given the right answer."""
    expected = oracle(graph.model, graph.feeds)
    shapes = {name: value.shape for name, value in graph.feeds.items()}
    programs = []
    for level in LEVELS:
        compiled = npu.compile(graph.model, precision, level=level)
        session = npu.InferenceSession(compiled, threads=2)
        assert_close(session.run(None, graph.feeds), expected, precision)
        programs.append(compiled.lower(dict(Signature(compiled.graph).check_shapes(shapes)), spec))
    return programs


def scopes(program):
    return {tensor.scope for group in program.groups for tensor in group.tensors}


def split_axes(program):
    return {group.split_axis for group in program.groups if group.split_factor > 1}


def elements_computed(program):
    return sum(each.target.size for each in program.instructions() if isinstance(each, Vector))


@pytest.mark.parametrize("batch", [1, 2, 5, 8, 9, 16, 37])
def test_all_levels_agree(batch, use_card):
    use_card(SLOW_LLB_CARD)
    graph = RandomGraph(300 + batch, [batch, 3, 5, 7], max_elements=6000)
    scheduled_at_every_level(graph, "fp32" if batch % 2 else "fp16", SLOW_LLB_CARD)


@pytest.mark.parametrize(
    ("seed", "shape", "kinds", "spec"),
    [
        (400, [8, 5, 7, 6], IMAGE_LAYERS, SLOW_LLB_CARD),
        (401, [13, 11, 33], TOKEN_LAYERS, SLOW_LLB_CARD),
        (402, [8, 300, 131], TOKEN_LAYERS, STCP920),
    ],
)
def test_tensors_come_nearer_with_each_level(seed, shape, kinds, spec, use_card):
    use_card(spec)
    graph = RandomGraph(seed, shape, 6, 2 * np.prod(shape), kinds)
    o0, o1, o2, o3 = map(scopes, scheduled_at_every_level(graph, "fp16", spec))
    assert o0 == {Space.DDR}
    assert o1 == {Space.DDR, Space.LLB}
    assert Space.L1 in o2 & o3


@pytest.mark.parametrize(
    ("seed", "shape", "axis"),
    [
        (402, [12, 13, 90, 97], "batch"),
        (408, [1, 13, 450, 233], "rows"),
        (411, [1, 13, 450, 233], "rows"),
    ],
)
def test_images_go_through_llb_in_pieces(seed, shape, axis):
    graph = RandomGraph(seed, shape, 5, 2 * np.prod(shape), IMAGE_LAYERS)
    _, o1, _, o3 = scheduled_at_every_level(graph, "fp32", STCP920)
    assert axis in split_axes(o3)
    assert not split_axes(o1)
    has_halos = elements_computed(o3) > elements_computed(o1)
    assert has_halos == (axis == "rows")
