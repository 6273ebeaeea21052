"""One looped program, at random lengths, against the program scheduled for exactly those."""

import os
from contextlib import closing
from functools import partial

import numpy as np
import pytest

import npu
from npu.emulator.timing.pmu import count_cycles
from npu.hardware.access.holder import held_clusters
from npu.hardware.spec import STCP920
from npu.isa.looped.unrolling import unrolled
from npu.runtime.execution.model import LoadedModel
from npu.runtime.programs.executables import make_executable
from npu.runtime.programs.looped import LoopedExecutable
from npu.runtime.programs.signature import Signature
from tests.support.cards import TINY_CARD
from tests.support.free_graphs import FreeGraph
from tests.support.guarded_launches import GuardedProgram
from tests.support.onnx_models import assert_close, oracle

pytestmark = pytest.mark.slow


def exact_answer(compiled, feeds):
    """None if the model cannot take these shapes."""
    make = partial(make_executable, compiled, "jit")
    with closing(LoadedModel(compiled, held_clusters(os.environ), 1, make)) as model:
        try:
            return list(model.run(feeds).values())
        except npu.errors.InputError:
            return None


def assert_same(outputs, expected, precision):
    for actual, wanted in zip(outputs, expected, strict=True):
        bound = {"fp32": 1e-5, "fp16": 5e-3}[precision] * np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(actual, wanted, 0, bound, strict=True)


def check(seed, precision, tries=6):
    """Gives how many lengths the model took, and how many of those its usual program did."""
    graph, rng = FreeGraph(seed), np.random.default_rng(seed)
    compiled = npu.compile(graph.model, precision)
    usual = GuardedProgram(compiled.lower_looped(None, STCP920), compiled.weights)
    session, valid, covered = npu.InferenceSession(compiled), 0, 0
    for _ in range(tries):
        feeds = graph.feeds(rng)
        sizes, inputs = dict(Signature(compiled.graph).check_tensors(feeds)), list(feeds.values())
        outputs = usual.run(sizes, inputs)
        if (expected := exact_answer(compiled, feeds)) is None:
            assert outputs is None
            with pytest.raises(npu.errors.InputError, match="cannot take"):
                session.run(None, feeds)
            continue
        valid, covered = valid + 1, covered + (outputs is not None)
        if outputs is None:
            special = GuardedProgram(compiled.lower_looped(sizes, STCP920), compiled.weights)
            outputs = special.run(sizes, inputs)
        assert_same(outputs, expected, precision)
        assert_same(session.run(None, feeds), expected, precision)
    return valid, covered


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_graphs_at_random_lengths(first, precision):
    seeds = range(first + 40 * (precision == "fp16"), 80)[:10]
    valid, covered = np.sum([check(seed, precision) for seed in seeds], axis=0)
    assert covered > valid / 2 > 15


def valid_feeds(graph, compiled):
    """The first that the model takes and in which nothing is empty, with their sizes."""
    rng = np.random.default_rng(0)
    for _ in range(200):
        feeds = graph.feeds(rng)
        sizes = dict(Signature(compiled.graph).check_tensors(feeds))
        if 0 not in sizes.values() and exact_answer(compiled, feeds):
            return feeds, sizes
    raise AssertionError("the model takes none of these lengths")


@pytest.mark.parametrize("spec", [STCP920, TINY_CARD], ids=["stcp920", "tiny"])
@pytest.mark.parametrize("seed", range(100, 112))
def test_a_launch_is_its_unrolled_program(seed, spec, use_card):
    use_card(spec)
    graph = FreeGraph(seed, layers=4)
    compiled = npu.compile(graph.model)
    feeds, sizes = valid_feeds(graph, compiled)
    program = compiled.lower_looped(sizes, spec)
    launch = LoopedExecutable(program, "jit", in_fp32=True).at(sizes)
    by_executor = [
        npu.InferenceSession(compiled, executor=name).run(None, feeds)
        for name in ("jit", "reference")
    ]
    assert_same(*by_executor, "fp32")
    assert_close(by_executor[1], oracle(graph.model, feeds))

    instructions = unrolled(program, sizes)
    if not launch.totals.int8_macs:  # Quads are padded, which the closed form leaves out.
        assert launch.totals == instructions.totals
    assert launch.totals.macs == instructions.totals.macs
    assert launch.work.cycles == pytest.approx(count_cycles(instructions).total, rel=0.2)
