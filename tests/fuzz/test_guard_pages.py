"""The JIT's code, for the host and for older CPUs, touches nothing outside its buffers."""

import random
from concurrent.futures.process import BrokenProcessPool

import pytest
from hypothesis import strategies as st

import npu
from npu.isa.status import Status
from tests.emulator.conftest import TARGETS
from tests.fuzz.child import child_process
from tests.fuzz.guarded_runs import overrun, run_model, run_program
from tests.fuzz.random_programs import KINDS
from tests.support.onnx_models import assert_close, oracle
from tests.support.random_graphs import RandomGraph


@pytest.fixture(scope="module")
def call():
    with child_process() as call:
        yield call


def expected_of(graph, precision):
    """FP16 needs an oracle that rounds alike: where terms cancel, FP32's result is far from it."""
    if precision == "fp32":
        return oracle(graph.model, graph.feeds)
    return npu.InferenceSession(graph.model, precision, executor="reference").run(None, graph.feeds)


def test_random_programs_and_graphs_stay_inside_their_buffers(fuzz, call):
    def case(seed):
        rng = random.Random(seed)
        kind, target = rng.choice([*KINDS, "graph"]), rng.choice([*TARGETS.values()])
        if kind in KINDS:
            call(run_program, kind, seed, target)
            return kind
        graph = RandomGraph(rng.getrandbits(64), layers=4, max_elements=5000)
        model, precision = graph.model.SerializeToString(), rng.choice(["fp16", "fp32"])
        outputs = call(run_model, model, graph.feeds, precision, target)
        assert_close(outputs, expected_of(graph, precision), precision)
        return kind

    assert fuzz(case, st.binary(min_size=8, max_size=8), quick=40).keys() == {*KINDS, "graph"}


@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 0)])
def test_a_guard_catches_a_single_byte(call, before, after):
    assert call(overrun, 0, 0) is Status.OK
    with pytest.raises(BrokenProcessPool):
        call(overrun, before, after)
