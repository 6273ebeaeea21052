"""`stc estimate`: once as a real process, and otherwise through its function."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import npu
from npu.compiler.lowering.host_costs import HOST_COSTS
from npu.emulator.timing.simulation import simulate
from npu.hardware.spec import MIB, STCP920
from npu.hardware.spec_ranges import RANGES
from npu.hardware.state.node import create_cards
from npu.runtime.device.clock import card_clock
from npu.tools.estimate import runs
from npu.tools.estimate.command import estimate
from tests.support.daemons import stc
from tests.support.narrow_models import narrow_tower
from tests.support.onnx_models import ModelBuilder, normal, small_classifier, two_convolutions
from tests.support.paths import REPOSITORY
from tests.support.small_ddr import rows, tower, usages

DOCS = REPOSITORY / "docs"
SHAPE = ["x=2x3x8x8"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_classifier(), "m.onnx")


@pytest.fixture
def figures(capsys):
    def run(model="m.onnx", **options):
        estimate(model, as_json=True, **options)
        return json.loads(capsys.readouterr().out)

    return run


def card(text):
    Path("card.toml").write_text(text)
    return Path("card.toml")


def test_it_times_the_compiled_program_with_no_card_in_sight(tmp_path):
    environ = os.environ | {"STC_STATE_DIR": str(tmp_path / "none")}
    result = stc("estimate", "m.onnx", "--shape", *SHAPE, "-O1", "--json", env=environ)
    assert (result.returncode, result.stderr) == (0, "")
    found = json.loads(result.stdout)
    program = npu.compile("m.onnx", "fp16", level=1).lower({"batch": 2}, STCP920, host=None)
    assert found["latency_ms"] == pytest.approx(simulate(program).cycles / 1e6)
    assert found["throughput_per_s"] == pytest.approx(4 * 2 * 1000 / found["latency_ms"])
    assert found["busy_cycles"][found["bound_by"]] == max(found["busy_cycles"].values())
    assert found["memory_bytes"]["ddr"] == program.weights_bytes + program.ddr_bytes
    assert all(0 < found["memory_bytes"][x] < STCP920.im_bytes for x in ("llb", "l1", "im"))

    keys = (DOCS / "models/estimates.md").read_text().split("| key |")[1].split("\n\n")[0]
    assert set(found) == set(re.findall(r"`(\w+)`", "".join(re.findall(r"\n\|[^|]*", keys))))


@pytest.mark.parametrize("options", [{"shape": SHAPE}, {"batch": "1,2"}])
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_fp32_is_marked_as_extrapolated_in_every_view(capsys, figures, options, precision):
    onnx.save(two_convolutions(), "m.onnx")
    estimate("m.onnx", precision, **options)
    text = capsys.readouterr().out
    assert text.startswith(f"Modelled, not measured: STCP920, {precision}, -O3\n")
    assert ("Extrapolated" in text) == (precision == "fp32")
    for each in np.ravel(figures(precision=precision, **options)):
        assert each["extrapolated"] == (precision == "fp32")


def test_fp16_is_extrapolated_too_if_most_of_the_work_is_on_fp32_inputs(figures):
    assert figures(precision="fp16", shape=SHAPE)["extrapolated"]


def test_it_leaves_out_the_host_costs_that_a_session_s_program_is_scheduled_for(figures):
    onnx.save(tower(2), "m.onnx")
    compiled = npu.compile("m.onnx", "fp16")
    for_session = simulate(compiled.lower({"batch": 2}, STCP920)).cycles
    for_card = simulate(compiled.lower({"batch": 2}, STCP920, host=None)).cycles
    assert figures(shape=["x=2x384"])["cycles"] == round(for_card) < round(for_session)


def test_a_sweep_gives_what_each_shape_does(figures):
    assert figures(batch="1, 2")[1] == figures(shape=SHAPE)


def test_a_sweep_changes_only_the_batch_axes(figures):
    m = ModelBuilder()
    x = m.Add(m.input("x", ["batch", "n"]), m.input("bias", ["n"]))
    onnx.save(m.build(m.Mul(x, m.input("scale", ["batch", 1]))), "m.onnx")
    (only,) = figures(batch="3", shape=["x=1x5", "bias=5"])
    assert only["shapes"] == {"x": [3, 5], "bias": [5], "scale": [3, 1]}


def test_a_sweep_keeps_its_rows_when_a_batch_does_not_fit(capsys):
    with pytest.raises(npu.NpuError, match=r"at batch 2000: .* too large"):
        estimate("m.onnx", batch="1,2000", card=card("ddr_bytes = 1048576"), as_json=True)
    assert [each["items"] for each in json.loads(capsys.readouterr().out)] == [1]


def test_the_example_card_is_faster(figures):
    ours = figures(shape=SHAPE)
    faster = figures(shape=SHAPE, card=DOCS / "examples/faster-ddr.toml")
    assert faster["card"] == "STCP920 with faster DDR"
    assert faster["latency_ms"] < ours["latency_ms"]


@pytest.mark.parametrize("end", ["low", "high"])
def test_the_least_and_the_greatest_card_that_a_file_can_describe_work(figures, end):
    text = "\n".join(f"{key} = {getattr(limits, end)}" for key, limits in RANGES.items())
    assert figures(shape=SHAPE, card=card(text))["latency_ms"] > 0


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, r'"x" is FP32 \[batch,3,8,8\]: give --shape'),
        ({"shape": ["z=1"]}, 'unknown input "z"'),
        ({"shape": ["x=1x3"], "batch": "2"}, r"expected FP32 \[batch,3,8,8\]"),
        ({"batch": "1,0"}, "expected positive numbers"),
        ({"batch": ""}, "expected positive numbers"),
    ],
)
def test_bad_arguments_are_explained(options, complaint):
    with pytest.raises(npu.NpuError, match=complaint):
        estimate("m.onnx", **options)


def test_a_fixed_batch_needs_no_shape_and_cannot_be_swept(figures):
    onnx.save(small_classifier(2), "m.onnx")
    assert figures()["items"] == 2
    with pytest.raises(npu.NpuError, match="free batch axis"):
        estimate("m.onnx", batch="1,2")


def length(m, x):
    return m.Gather(m.Shape(x), 0)


def branch(m, x, condition):
    heavy = m.subgraph(lambda g: [g.MatMul(x, normal(16, 16))])
    light = m.subgraph(lambda g: [g.Neg(x)])
    return m.If(condition, then_branch=heavy, else_branch=light, name="decider")


def loop(m, x, trips, goes_on=lambda g, going, _: going):
    def body(g, trip, going, state):
        return goes_on(g, going, state), branch(g, state, g.Less(trip, 2))

    graph = m.subgraph(body, ([], np.int64), ([], bool), (["n", 16], np.float32))
    return m.Loop(trips, True, x, body=graph, name="decider")


def rows_of(m, x, count):
    end = m.Reshape(m.Cast(count, to=onnx.TensorProto.INT64), [1])
    return m.MatMul(m.Slice(x, [0], end, name="decider"), normal(16, 16))


def as_float(m, x):
    return m.Cast(x, to=onnx.TensorProto.FLOAT)


def recurrent(m, x):
    return m.RNN(m.Unsqueeze(x, [1]), normal(1, 8, 16), normal(1, 8, 8), hidden_size=8)


DECIDED_BY_SHAPES = {
    "branch": lambda m, x: branch(m, x, m.Greater(length(m, x), 4)),
    "loop": lambda m, x: loop(m, x, length(m, x)),
    "length": lambda m, x: rows_of(m, x, m.Sqrt(as_float(m, length(m, x)))),
    "mask": lambda m, x: m.NonZero(m.Expand(m.Greater(length(m, x), 4), m.Shape(x))),
    "recurrent": recurrent,
    "noise": lambda m, x: m.Add(x, m.RandomNormalLike(x)),
}


@pytest.mark.parametrize("name", DECIDED_BY_SHAPES)
def test_what_shapes_decide_is_estimated_as_a_real_run_is_profiled(figures, monkeypatch, name):
    monkeypatch.setattr(runs, "_HOST_COSTS", HOST_COSTS)  # So that both have the same programs.
    m = ModelBuilder()
    compiled = npu.compile(m.build(DECIDED_BY_SHAPES[name](m, m.input("x", ["n", 16]))), "fp16")
    assert not compiled.graph.is_straight_line
    compiled.save("m.stcm")
    for found in figures("m.stcm", batch="3,9"):
        real = npu.profile(compiled, shapes=found["shapes"], runs=1).summary()["modelled"]
        assert found["cycles"] == pytest.approx(real["cycles"], abs=1)
        assert found["busy_cycles"] == pytest.approx(real["busy_cycles"], abs=1)
        assert found["link_bytes"] == real["link_bytes"]


def total(m, x):
    return m.ReduceSum(x, keepdims=0)


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (lambda m, x: m.NonZero(x, name="decider"), 'a length depends on the values of input "x"'),
        (lambda m, x: rows_of(m, x, m.RandomUniform(shape=[1])), "a length depends on random"),
        (lambda m, x: branch(m, x, m.input("on", [], bool)), 'which branch .* input "on"'),
        (lambda m, x: loop(m, x, m.input("trips", [], np.int64)), 'how often .* input "trips"'),
        (lambda m, x: loop(m, x, 5, lambda g, _, y: g.Less(total(g, y), 1.0)), 'how often .* "x"'),
        (lambda m, x: rows_of(m, x, total(m, recurrent(m, x))), 'a length .* input "x"'),
    ],
)
def test_where_data_decides_the_node_and_the_data_are_named(write, complaint):
    m = ModelBuilder()
    onnx.save(m.build(write(m, m.input("x", ["n", 16]))), "m.onnx")
    with pytest.raises(npu.NpuError, match=f'node "decider": {complaint}.*stc prof record'):
        estimate("m.onnx", shape=["x=4x16"])


def test_an_empty_batch_has_no_throughput(capsys, figures):
    estimate("m.onnx", shape=["x=0x3x8x8"])
    assert "0 ms" in capsys.readouterr().out
    assert not figures(shape=["x=0x3x8x8"])["throughput_per_s"]


@pytest.mark.parametrize(
    ("layers", "count", "split"), [(2, 4, "batch"), (8, 4, "layers"), (12, 6, "layers")]
)
@pytest.mark.parametrize(("precision", "ddr_bytes"), [("fp16", MIB), ("fp32", 2 * MIB)])
@pytest.mark.usefixtures("scheduled")
def test_a_split_is_estimated_at_what_a_real_run_is_charged(
    figures, monkeypatch, capsys, layers, count, split, precision, ddr_bytes
):
    monkeypatch.setattr(runs, "_HOST_COSTS", HOST_COSTS)  # So that both have the same programs.
    onnx.save(tower(layers), "m.onnx")
    options = {"batch": "7", "clusters": count, "card": card(f"ddr_bytes = {ddr_bytes}")}
    options["precision"] = precision
    (found,) = figures(**options)
    create_cards(cards := Path("cards").absolute(), 2, replace(STCP920, ddr_bytes=ddr_bytes))
    monkeypatch.setenv("STC_STATE_DIR", str(cards))
    session = npu.InferenceSession("m.onnx", precision, clusters=count)
    start_ns = card_clock.now_ns
    session.run(None, rows(7))
    charged = [*usages(cards), *usages(cards, 1)][:count]

    assert (found["split"], found["cards"]) == (split, 1 + (count > 4))
    assert found["cycles"] == pytest.approx(card_clock.now_ns - start_ns, abs=2 * count)
    assert [x["ddr_bytes"] for x in found["clusters"]] == [x.reserved_bytes for x in charged]
    sent = sum(each.counters.peer_bytes for each in charged)
    assert sum(each["peer_bytes"] for each in found["clusters"]) == sent
    assert (sent > 0) == (split == "layers")
    cycles = [each["cycles"] for each in found["clusters"]]
    pace = max(cycles) if sent else sum(cycles) / 4
    assert found["throughput_per_s"] == pytest.approx(7e9 / pace, 1e-3)

    estimate("m.onnx", **options | {"batch": None, "shape": ["x=7x384"]})
    assert re.search(rf"on {count} clusters .*\nby {split} +cluster 0", capsys.readouterr().out)


def test_narrow_weights_are_fetched_as_they_are_stored_and_marked_as_hypothetical(figures, capsys):
    onnx.save(narrow_tower(), "narrow.onnx")
    found = figures("narrow.onnx", shape=["x=1x128"])
    assert found["narrow_weights"] == ["INT8", "NF4", "UINT4"]
    bits = 5.25, 5, 4.5, 8.25  # Of each layer's weights, with their scales and zero points.
    assert found["link_bytes"]["weights_from_ddr"] == 128 * 128 * sum(bits) / 8
    assert figures(shape=SHAPE)["narrow_weights"] == []
    estimate("narrow.onnx", shape=["x=1x128"])
    assert "the real card cannot multiply floats by narrow weights" in capsys.readouterr().out
