"""`stc hpaa`: its figures against the real FP16 program, its fixes, and the command itself."""

import json
import math
from functools import partial

import numpy as np
import onnx
import pytest

import npu
from npu.compiler.frontend.tensors import OnnxModel
from npu.tools.hpaa.analysis import analyse
from npu.tools.hpaa.fix import find_fix
from npu.tools.hpaa.report import distance
from tests.support import flan_t5, published
from tests.support.daemons import only_error, stc
from tests.support.narrow_models import narrow_tower
from tests.support.onnx_models import (
    ModelBuilder,
    assert_close,
    normal,
    oracle,
    relative_error,
    small_classifier,
)
from tests.support.overflowing import LARGE, SMALL, decomposed_layer_norm, residual_network
from tests.support.random_graphs import RandomGraph


def report_on(model, feeds, kept=()):
    return analyse(OnnxModel(model), feeds, kept, 0.01)


def figures_of(report):
    return {node.name: next(iter(node.tensors.values())) for node in report.nodes}


def starts_of(report):
    return [(node.name, node.cause) for node in report.starts]


def checked_fix(model, feeds):
    """The nodes to keep, with which a strict session must be right."""
    names, _ = find_fix(report_on(model, feeds), (), partial(report_on, model, feeds))
    session = npu.InferenceSession(model, "fp16", keep_fp32=names, strict_fp16=True)
    assert_close(session.run(None, feeds), oracle(model, feeds), "fp16")
    return names


@pytest.mark.parametrize(
    ("model", "x"), [(small_classifier(), normal(2, 3, 8, 8)), (residual_network(), SMALL["x"])]
)
def test_the_replay_rounds_just_what_the_real_program_does(model, x):
    (real,) = npu.InferenceSession(model, "fp16").run(None, {"x": x})
    report = report_on(model, {"x": x})
    assert [node.name for node in report.nodes] == [node.name for node in model.graph.node]
    *_, last = figures_of(report).values()
    (exact,) = oracle(model, {"x": x})
    assert last.error.relative == pytest.approx(relative_error(real, exact), rel=0.02)
    assert last.error.largest == pytest.approx(np.abs(real - exact).max(), rel=0.02)
    assert report.is_sound
    assert not report.starts


@pytest.mark.parametrize("seed", range(8))
def test_on_random_graphs_the_replay_has_the_real_programs_error(seed):
    graph = RandomGraph(seed)
    report = report_on(graph.model, graph.feeds)
    replayed = {name: x for node in report.nodes for name, x in node.tensors.items()}
    for name, real in report.outputs.items():
        assert replayed[name].error.relative == pytest.approx(real.relative, rel=0.05, abs=1e-6)


def test_a_square_that_is_never_stored_is_no_overflow():
    report = report_on(decomposed_layer_norm(), {"x": normal(4, 32, scale=800)})
    assert report.is_sound
    assert figures_of(report)["square"].own_error == 0
    assert not report.starts
    assert not report.lacking_headroom


def test_an_overflow_is_one_nodes_own_and_the_next_inherits_it():
    report = report_on(residual_network(), LARGE)
    assert starts_of(report) == [("residual", "overflow")]
    assert report.overflow == "residual"
    figures = figures_of(report)
    assert figures["residual"].infinities > 0
    assert figures["residual"].inherited_error < 1e-3 < figures["residual"].own_error
    assert figures["head"].own_error < 1e-3
    assert figures["head"].inherited_error == math.inf


def test_a_fix_leaves_room_for_larger_inputs():
    nearly = {"x": LARGE["x"] / 3}
    assert report_on(residual_network(), nearly).is_sound
    assert checked_fix(residual_network(), nearly) == ["residual"]
    assert checked_fix(residual_network(), SMALL) == []


def test_a_residual_stream_is_kept_whole_since_other_inputs_may_swell_it_sooner():
    m = ModelBuilder()
    x = m.input("x", [4, 16])
    for number, scale in enumerate([0.1, 0.1, 1e3]):
        branch = m.MatMul(x, normal(16, 16, seed=number, scale=scale))
        x = m.Add(branch, x, name=f"layer{number}")
    model = m.build(m.MatMul(x, normal(16, 4)))
    assert checked_fix(model, {"x": SMALL["x"] * 2}) == ["layer2", "layer0", "layer1"]


def test_values_that_vanish_in_fp16_are_found_and_fixed():
    m = ModelBuilder()
    faint = m.MatMul(m.input("x", [8, 16]), normal(16, 16, scale=1e-3), name="faint")
    model, feeds = m.build(m.MatMul(faint, normal(16, 4))), {"x": normal(8, 16, scale=1e-5)}
    assert starts_of(report_on(model, feeds)) == [("faint", "rounding")]
    assert checked_fix(model, feeds) == ["faint"]


def test_a_cancellation_is_blamed_on_the_rounding_before_it():
    m = ModelBuilder()
    shifted = m.Add(m.input("x", [8, 16]), 3000.0, name="shift")
    halves = m.Split(m.MatMul(shifted, np.eye(16, dtype=np.float32)), outputs=2)
    model, feeds = m.build(m.Sub(*halves, name="difference")), {"x": normal(8, 16)}
    assert starts_of(report_on(model, feeds)) == [("difference", "amplification")]
    assert checked_fix(model, feeds) == ["shift"]


def test_an_overflow_inside_a_loop_is_found_and_fixed():
    def body(g, _trip, goes_on, state):
        grown = g.MatMul(state, 30 * np.eye(16, dtype=np.float32), name="grow")
        return goes_on, g.MatMul(grown, np.eye(16, dtype=np.float32)[::-1])

    m = ModelBuilder()
    graph = m.subgraph(body, ([], np.int64), ([], bool), (["n", 16], np.float32))
    state = m.Loop(m.input("trips", [], np.int64), True, m.input("x", ["n", 16]), body=graph)
    model = m.build(m.Mul(state, 1e-6))
    feeds = {"trips": np.array(4), "x": normal(3, 16)}
    assert starts_of(report_on(model, feeds)) == [("loop0", "overflow")]
    assert "loop0/grow" in checked_fix(model, feeds)
    assert report_on(model, feeds, ["loop0"]).is_sound


def test_lengths_from_data_and_nodes_that_nothing_needs():
    m = ModelBuilder()
    x = m.MatMul(m.input("x", ["n", 16]), normal(16, 16))
    m.NonZero(m.Neg(x), name="idle")
    rows = m.Compress(x, m.input("wanted", ["n"], bool), axis=0)
    model = m.build(m.MatMul(rows, normal(16, 4), name="last"), m.Shape(rows))
    figures = figures_of(report_on(model, {"x": normal(5, 16), "wanted": np.arange(5) != 2}))
    assert figures["idle"] is None
    assert 0 < figures["last"].own_error < 1e-3
    assert 0 < figures["last"].inherited_error < 1e-3


@pytest.mark.parametrize("batch", [4, "n"])
def test_every_sample_counts_whatever_the_models_batch(batch):
    samples = np.concatenate([SMALL["x"]] * 2 + [LARGE["x"], SMALL["x"]] * 2)
    assert starts_of(report_on(residual_network(batch), {"x": samples})) == [
        ("residual", "overflow")
    ]


@pytest.mark.parametrize("seed", range(3))
def test_distances_agree_with_their_definitions(seed):
    exact = normal(150_001, seed=seed).astype(np.float64)
    found = exact + normal(150_001, seed=seed + 9, scale=0.1)
    masks = [-np.inf, np.inf]
    result = distance(np.append(found, masks), np.append(exact, masks))
    cosine = found @ exact / np.linalg.norm(found) / np.linalg.norm(exact)
    errors = np.abs(found - exact)
    assert (result.relative, result.largest, result.mean, result.cosine) == pytest.approx(
        (relative_error(found, exact), errors.max(), errors.mean(), cosine), rel=1e-4
    )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(residual_network(), "m.onnx")
    np.savez("large.npz", **LARGE)
    return tmp_path


@pytest.mark.slow
def test_the_commands_take_a_model_from_an_overflow_to_a_fix(folder):
    strict_run = ("-i", "large.npz", "--precision", "fp16", "--strict-fp16", "-o", "out.npz")
    assert 'node "residual" overflows FP16' in only_error(stc("run", "m.onnx", *strict_run))
    text = stc("hpaa", "m.onnx", "--input", "large.npz", "--fix", "fix.txt").stdout
    assert 'Trouble starts at "residual" (Add)' in text
    stc("compile", "m.onnx", "-o", "m.stcm", "--precision", "fp16", "--keep-fp32", "fix.txt")
    assert stc("run", "m.stcm", *strict_run).returncode == 0
    assert_close([np.load("out.npz")["head:0"]], oracle(residual_network(), LARGE), "fp16")
    stc("run", "m.onnx", *strict_run, "--keep-fp32", "fix.txt", "--watch", "residual:0")
    assert np.load("out.npz")["residual:0"].max() > 65504
    assert "give its ONNX file" in only_error(stc("hpaa", "m.stcm", "-i", "large.npz"))


def test_json_has_null_for_an_error_beyond_measure(folder):
    result = stc("hpaa", "m.onnx", "-i", "large.npz", "--json")
    assert result.returncode == 1
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert report["starts"] == [report["overflow"]] == ["residual"]
    assert report["nodes"][-1]["tensors"]["head:0"]["relative_error"] is None


def test_the_exit_status_says_whether_fp16_is_sound(folder):
    np.savez("small.npz", **SMALL)
    assert stc("hpaa", "m.onnx", "-i", "small.npz").returncode == 0
    assert stc("hpaa", "m.onnx", "-i", "large.npz").returncode == 1
    assert stc("hpaa", "m.onnx", "-i", "large.npz", "--fix", "fix.txt").returncode == 0


def test_an_output_that_is_nan_in_fp32_too_fails_and_names_its_node(folder):
    m = ModelBuilder()
    root = m.Sqrt(m.Sub(m.Neg(m.Abs(m.input("x", [4, 16]))), 1.0), name="root")
    onnx.save(m.build(m.MatMul(root, normal(16, 4))), "nan.onnx")
    result = stc("hpaa", "nan.onnx", "-i", "large.npz")
    assert result.returncode == 1
    assert 'Trouble starts at "root" (Sqrt): it gives NaN even in FP32' in result.stdout
    assert "NaN in FP32 too" in stc("hpaa", "nan.onnx", "-i", "large.npz", "--fix", "x.txt").stderr


def test_the_error_of_integers_is_the_share_that_differ():
    assert distance(np.array([1000, 1001, 7, 7]), np.array([1001, 1001, 7, 7])).relative == 0.25


def test_a_fix_that_does_not_help_is_not_offered():
    report = report_on(residual_network(), LARGE)
    with pytest.raises(npu.NpuError, match="found no small set of nodes"):
        find_fix(report, (), lambda _names: report)


@pytest.mark.model
def test_flan_t5_is_right_by_default_and_its_fix_holds_on_other_sentences(tmp_path, caplog):
    def check(session, sentences):
        feeds = flan_t5.inputs(sentences)
        (found,), (exact,) = session.run(None, feeds), oracle(path, feeds)
        assert relative_error(found, exact) < 1e-2

    path, samples, fix = flan_t5.path(), tmp_path / "samples.npz", tmp_path / "fix.txt"
    feeds = flan_t5.inputs(published.SENTENCES[:2])
    assert_close(npu.InferenceSession(path).run(None, feeds), oracle(path, feeds))
    assert not caplog.records
    check(npu.InferenceSession(path, "fp16"), published.SENTENCES[:2])
    (warning,) = caplog.records

    np.savez(samples, **feeds)
    report = json.loads(stc("hpaa", path, "--input", samples, "--fix", fix, "--json").stdout)
    assert f'node "{report["starts"][0]}" overflows' in warning.getMessage()
    assert report["fix"]["fp16_share"] >= 0.85

    fixed = npu.InferenceSession(path, "fp16", keep_fp32=fix, strict_fp16=True)
    check(fixed, published.SENTENCES[2:])
    check(fixed, ["Translate to German: 12 + 30 = 42!!! " * 12, "", "Wie spät ist es?"])


def test_narrow_weights_and_their_int8_activations_are_not_errors_of_fp16():
    report = report_on(narrow_tower(), {"x": normal(4, 128)})
    *_, last = figures_of(report).values()
    (output,) = report.outputs.values()
    assert 0 < output.relative < 1e-3
    assert output.relative == pytest.approx(last.error.relative, rel=0.05)
    assert report.fp16_share == 0.75  # The first layer reads the FP32 input.
