"""The whole stack on random graphs: against ONNX Runtime, and each executor against the other."""

from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.hardware.spec import KIB, STCP920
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
