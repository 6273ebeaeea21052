"""Models that one cluster refuses, split by layers."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import npu
from npu.compiler.multicluster.parts import cut_into_parts
from npu.compiler.multicluster.plan import SplitPlan
from npu.hardware.spec import KIB, MIB, STCP920
from npu.hardware.state.node import create_cards
from npu.runtime import load
from tests.kernels.test_operators import KERNELS, mixed
from tests.support import published
from tests.support.daemons import only_error, stc
from tests.support.manuals import run_manual
from tests.support.narrow_models import narrow_tower
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle, relative_error
from tests.support.random_graphs import RandomGraph
from tests.support.small_ddr import SMALL_DDR, WIDTH, have_run, reserved_bytes, rows, tower, usages


def assert_same(outputs, expected):
    for actual, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def split_on_small_card(use_card, ddr_bytes, model, **options):
    """A session on four clusters, of which one has refused the model."""
    use_card(replace(STCP920, ddr_bytes=ddr_bytes))
    with pytest.raises(npu.NpuError, match="clusters=N"):
        npu.InferenceSession(model, **options)
    return npu.InferenceSession(model, clusters=4, **options)


@pytest.mark.parametrize("executor", ["jit", "reference"])
@pytest.mark.parametrize(("precision", "ddr_bytes"), [("fp16", MIB), ("fp32", 2 * MIB)])
def test_a_model_that_one_cluster_refuses_runs_on_four(use_card, executor, precision, ddr_bytes):
    model, options = tower(), {"precision": precision, "executor": executor}
    whole = npu.InferenceSession(model, **options)
    split = split_on_small_card(use_card, ddr_bytes, model, **options)
    for feeds in (rows(5), rows(0)):
        assert_same(split.run(None, feeds), whole.run(None, feeds))
        assert_close(split.run(None, feeds), oracle(model, feeds), precision)


WEIGHTY = ("matmul", "matmul", "matmul", "activation", "layer_norm", "softmax", "skip")


class HeavyGraph(RandomGraph):
    """Its operands are all weights, so that they and not its inputs fill DDR."""

    def _operand(self, shape, scale=1.0):
        return self._values(shape, scale)


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_that_one_cluster_refuses(use_card, seed):
    precision = "fp32" if seed % 2 else "fp16"
    graph = HeavyGraph(seed, [2, 67], 24, 20_000, WEIGHTY)
    compiled = npu.compile(graph.model, precision)
    expected = npu.InferenceSession(compiled).run(None, graph.feeds)
    session = split_on_small_card(use_card, len(compiled.weights) - 1, compiled)
    outputs = session.run(None, graph.feeds)
    assert_same(outputs, expected)
    assert_close(outputs, oracle(graph.model, graph.feeds), precision)


def check_cut_in_four(monkeypatch, compiled, feeds):
    """For a model with too few weights to need it."""
    expected = npu.InferenceSession(compiled).run(None, feeds)
    monkeypatch.setattr(
        load, "plan_split", lambda x, *rest: SplitPlan(cut_into_parts(x.graph, *rest))
    )
    outputs = npu.InferenceSession(compiled, clusters=4).run(None, feeds)
    # FP32's last bit may move. One more rounding to FP16 would be a thousand times this.
    assert max(map(relative_error, outputs, expected)) <= 2e-7


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(x, marks=pytest.mark.large) for x in range(4, 50))]
)
def test_cuts_among_layers_of_every_kind_round_nothing(monkeypatch, seed):
    graph = RandomGraph(seed, layers=12, max_elements=5000)
    compiled = npu.compile(graph.model, "fp16" if seed % 3 else "fp32")
    check_cut_in_four(monkeypatch, compiled, graph.feeds)


def test_cuts_among_custom_kernels_round_nothing(monkeypatch):
    check_cut_in_four(
        monkeypatch, npu.compile(mixed(), "fp16", kernels=KERNELS), {"x": normal(9, 24)}
    )


@pytest.mark.model
@pytest.mark.parametrize(("precision", "ddr_bytes"), [("fp16", 32 * MIB), ("fp32", 64 * MIB)])
def test_minilm_runs_on_four_small_clusters(use_card, precision, ddr_bytes):
    compiled, feeds = npu.compile(published.minilm_path(), precision), published.minilm_inputs()
    expected = npu.InferenceSession(compiled).run(None, feeds)
    outputs = split_on_small_card(use_card, ddr_bytes, compiled).run(None, feeds)
    assert_same(outputs, expected)
    assert_close(outputs, oracle(published.minilm_path(), feeds), precision)


@pytest.mark.parametrize(("precision", "element_bytes"), [("fp16", 2), ("fp32", 4)])
def test_each_cluster_holds_its_part_and_what_crosses_a_cut_is_a_peer_copy(
    node, precision, element_bytes
):
    session = npu.InferenceSession(tower(), precision, clusters=4)
    assert reserved_bytes(node) == [2 * WIDTH * WIDTH * element_bytes] * 4
    session.run(None, rows(5))
    assert have_run(node) == [True] * 4
    tensor_bytes = 5 * WIDTH * element_bytes
    assert [each.counters.peer_bytes // tensor_bytes for each in usages(node)] == [2, 1, 1, 0]
    del session
    assert reserved_bytes(node) == [0] * 4


def test_parts_may_be_on_several_cards(tmp_path, monkeypatch):
    model = tower(18)
    expected = npu.InferenceSession(model).run(None, rows(2))
    create_cards(tmp_path, 2, SMALL_DDR)
    monkeypatch.setenv("STC_STATE_DIR", str(tmp_path))
    with pytest.raises(npu.NpuError, match=r"do not fit in 4 clusters .* at least clusters=6"):
        npu.InferenceSession(model, clusters=4)
    assert_same(npu.InferenceSession(model, clusters=6).run(None, rows(2)), expected)
    assert [each.counters.instructions > 0 for each in usages(tmp_path, 1)] == [1, 1, 0, 0]


def test_watched_tensors_come_from_any_part_and_may_stay_on_the_card(use_card):
    names = ["tanh1:0", "y:0", "tanh7:0"]
    expected = npu.InferenceSession(tower(), watch=names[::2]).run(names, rows(3))
    session = split_on_small_card(use_card, 2 * MIB, tower(), watch=names[::2])
    outputs = session.run_on_device(names, {"x": npu.host.to_device(rows(3)["x"], device=2)})
    assert {each.device.id for each in outputs} == {2}
    assert_same([each.numpy() for each in outputs], expected)


def overflowing_tower():
    m = ModelBuilder()
    x = m.input("x", ["batch", WIDTH])
    for layer in range(4):
        x = m.MatMul(x, normal(WIDTH, WIDTH, seed=layer), name=f"dense{layer}")
    return m.build(x)


@pytest.mark.parametrize("ddr_bytes", [MIB, 16 * MIB], ids=["layers", "batch"])
def test_an_overflow_repeats_the_whole_run_in_fp32_or_is_refused(use_card, ddr_bytes):
    use_card(replace(STCP920, ddr_bytes=ddr_bytes))
    model, feeds = overflowing_tower(), rows(4)
    feeds["x"][3] *= 100
    outputs = npu.InferenceSession(model, "fp16", clusters=4).run(None, feeds)
    assert_close(outputs, oracle(model, feeds), "fp16")
    with pytest.raises(npu.NpuError, match='node "dense1" overflows FP16'):
        npu.InferenceSession(model, "fp16", clusters=4, strict_fp16=True).run(None, feeds)


def test_what_cannot_be_cut_is_named(node):
    m = ModelBuilder()
    wide = m.build(m.MatMul(m.input("x", [1, 1024]), normal(1024, 1024), name="wide"))
    with pytest.raises(npu.NpuError, match=r'"wide" has 4 MiB of weights.* one operator'):
        npu.InferenceSession(wide, clusters=4)
    model = tower()
    model.graph.node.append(onnx.helper.make_node("NonZero", ["y:0"], ["z"], "find"))
    model.graph.output.append(onnx.ValueInfoProto(name="z"))
    with pytest.raises(npu.NpuError, match='node "find" needs the host'):
        npu.InferenceSession(model, clusters=4)


def test_a_part_that_finds_its_cluster_full_leaves_nothing_behind(node):
    tensor = npu.host.zeros(1200 * KIB, "uint8", device=3)
    with pytest.raises(npu.NpuError, match="cluster 3 of card 0 is out of DDR") as refusal:
        npu.InferenceSession(tower(), clusters=4)
    assert refusal.traceback
    assert reserved_bytes(node) == [0, 0, 0, np.prod(tensor.shape)]


def test_stc_run_takes_clusters(node, tmp_path):
    npu.compile(tower()).save(tmp_path / "m.stcm")
    np.save(tmp_path / "x.npy", rows(2)["x"])
    command = ("run", "m.stcm", "-i", "x.npy", "-o", "y.npy")
    assert "--clusters N" in only_error(stc(*command, cwd=tmp_path))
    assert stc(*command, "--clusters", "4", cwd=tmp_path).returncode == 0
    assert_close([np.load(tmp_path / "y.npy")], oracle(tower(), rows(2)))


def test_the_manual_runs(tmp_path, monkeypatch, node):
    monkeypatch.chdir(tmp_path)
    onnx.save(tower(2), "small.onnx")
    onnx.save(tower(), "large.onnx")
    names = run_manual("models/npc-clusters.md")
    assert "split the model by layers" in names["refusal"]
    assert_close(names["by_batch"], oracle(tower(2), names["feeds"]))
    assert_close(names["by_layers"], oracle(tower(), names["feeds"]))


def test_narrow_weights_are_split_as_they_are_stored(use_card):
    compiled, feeds = npu.compile(narrow_tower(WIDTH)), rows(3)
    expected = npu.InferenceSession(compiled).run(None, feeds)
    session = split_on_small_card(use_card, len(compiled.weights) * 2 // 3, compiled)
    assert_same(session.run(None, feeds), expected)
