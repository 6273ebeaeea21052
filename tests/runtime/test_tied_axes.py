"""Axes with one name may differ, as in ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

import npu
from npu.compiler import from_onnx
from npu.compiler.analysis.batch_axis import keeps_rows_independent
from npu.errors import DeviceError, InputError, ModelError
from npu.hardware.spec import STCP920
from npu.isa.storage import stcm
from npu.runtime.load import load_model
from npu.runtime.loading.models import open_model
from tests.formats.stcm_files import sections_of
from tests.support.kernel_examples import softmax
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle, small_classifier
from tests.support.random_graphs import RandomGraph
from tests.support.small_ddr import SMALL_DDR, WIDTH, reserved_bytes, tower
from tests.support.tied_axes import masked, masked_feeds, merged_decoder, scorer, scorer_feeds

DIFFERING = scorer_feeds((2, 3), (1, 5))


def check(session, model, feeds, precision="fp32"):
    assert_close(session.run(None, feeds), oracle(model, feeds), precision)


def in_form(form, model, folder, precision=None):
    onnx.save(model, folder / "m.onnx")
    if form == "stcm":
        npu.compile(model, precision).save(folder / "first.stcm")
        npu.compile(folder / "first.stcm", level=1).save(folder / "m.stcm")
    if form == "compiled":
        return npu.compile(model, precision)
    return {"proto": model, "bytes": model.SerializeToString()}.get(form, folder / f"m.{form}")


@pytest.fixture
def general_compilations(monkeypatch):
    calls, usual = [], from_onnx.compile_general
    monkeypatch.setattr(from_onnx, "compile_general", lambda *x: calls.append(x) or usual(*x))
    return calls


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("form", ["proto", "bytes", "onnx", "compiled", "stcm"])
def test_every_form_of_a_model_takes_axes_that_differ(form, precision, tmp_path):
    session = npu.InferenceSession(in_form(form, scorer(), tmp_path, precision), precision)
    for feeds in (DIFFERING, scorer_feeds(), scorer_feeds(keys=(4, 3))):
        check(session, scorer(), feeds, precision)
    assert [x.shape for x in session.get_inputs()] == [["batch", "length", 64]] * 2


@pytest.mark.parametrize("form", ["onnx", "stcm"])
def test_arithmetic_on_lengths_sees_that_a_mask_is_longer_than_the_ids(form, tmp_path):
    session = npu.InferenceSession(in_form(form, masked(), tmp_path))
    for lengths in ((3, 3), (1, 7), (3, 4)):
        check(session, masked(), masked_feeds(*lengths))


def test_a_merged_decoder_takes_both_branches():
    model, cache = merged_decoder(), normal(1, 0, 8)
    session = npu.InferenceSession(model)
    for step, source in enumerate([normal(2, 5, 8), normal(2, 5, 8), normal(2, 0, 8)]):
        feeds = {"token": normal(2, 1, 8, seed=step), "source": source, "cache": cache}
        feeds["use_cache"] = np.array([step > 0])
        check(session, model, feeds)
        _, cache = session.run(None, feeds)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_whose_free_axes_all_have_one_name(seed):
    graph = RandomGraph(seed, max_elements=3000)
    for dim in (x for each in graph.model.graph.input for x in each.type.tensor_type.shape.dim):
        if dim.dim_param:
            dim.dim_param = "n"
    check(npu.InferenceSession(graph.model, executor="reference"), graph.model, graph.feeds)


def test_a_model_that_cannot_be_compiled_with_its_axes_tied_has_them_independent():
    m = ModelBuilder()
    a, b = m.input("a", ["n"]), m.input("b", ["n"])
    model = m.build(m.Reshape(m.Slice(a, m.Shape(b), m.Shape(a)), [2, 2]))
    check(npu.InferenceSession(model), model, {"a": normal(7), "b": normal(3)})


def test_tensors_on_the_device_may_differ_too():
    feeds = {name: npu.host.to_device(x) for name, x in DIFFERING.items()}
    (scores,) = npu.InferenceSession(scorer()).run_on_device(None, feeds)
    assert_close([scores.numpy()], oracle(scorer(), DIFFERING))


def test_the_general_graph_is_compiled_once_and_only_when_needed(general_compilations):
    session = npu.InferenceSession(scorer())
    session.run(None, scorer_feeds())
    with pytest.raises(InputError, match=r'"keys": expected FP32 \[batch,length,64\], got'):
        session.run(None, DIFFERING | {"keys": normal(1, 5, 63)})
    assert not general_compilations
    requests = [scorer_feeds(keys=(1, length)) for length in range(4, 8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda feeds: check(session, scorer(), feeds), requests))
    assert len(general_compilations) == 1


def test_a_model_with_no_tied_axes_has_no_general_graph(general_compilations):
    assert npu.compile(small_classifier()).make_general is None
    assert not general_compilations


@pytest.mark.parametrize("model", [scorer(), masked()], ids=["same constants", "more constants"])
def test_the_general_graph_leaves_the_usual_one_as_it_is_and_shares_its_weights(model, tmp_path):
    alone = open_model(model)
    npu.compile(model).save(tmp_path / "m.stcm")
    for compiled in (npu.compile(model), open_model(tmp_path / "m.stcm")):
        assert str(compiled.graph) == str(alone.graph)
        np.testing.assert_array_equal(compiled.weights, alone.weights)
        general = compiled.generalised()
        assert general.weights.ctypes.data == compiled.weights.ctypes.data
        assert len(general.weights) <= len(compiled.weights) + 256


def test_the_weights_take_ddr_once_and_closing_frees_both_graphs(use_card):
    node, model = use_card(STCP920), load_model(scorer())
    weights_bytes = reserved_bytes(node)[-1]
    model.run(DIFFERING)
    assert reserved_bytes(node)[-1] == weights_bytes > 0  # A cluster that has had no run.
    model.close()
    assert reserved_bytes(node) == [0] * 4


def test_a_closed_model_does_not_load_its_general_graph(general_compilations):
    model = load_model(scorer())
    model.close()
    with pytest.raises(DeviceError, match="unloaded"):
        model.run(DIFFERING)
    assert not general_compilations


def test_a_request_that_the_model_cannot_take_names_the_node_and_the_axes():
    session = npu.InferenceSession(scorer())
    with pytest.raises(InputError) as caught:
        session.run(None, scorer_feeds((2, 3), (3, 3)))
    assert 'node "scores"' in str(caught.value)
    assert 'axis "batch" is 2 in input "queries" but 3 in input "keys"' in str(caught.value)
    check(session, scorer(), DIFFERING)


def test_a_file_is_found_again_from_another_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(scorer(), "m.onnx")
    session = npu.InferenceSession("m.onnx")
    monkeypatch.chdir("/")
    check(session, scorer(), DIFFERING)


def test_a_source_that_has_changed_or_gone_is_never_used(tmp_path):
    path, other = in_form("onnx", scorer(), tmp_path), scorer()
    session = npu.InferenceSession(path)
    other.graph.initializer[0].raw_data = normal(64, 64, seed=9).tobytes()
    onnx.save(other, path)
    with pytest.raises(InputError, match=r"has changed since it was loaded.*`npu.compile`"):
        session.run(None, DIFFERING)
    path.unlink()
    with pytest.raises(InputError, match=r"cannot read .*leave it in place"):
        session.run(None, DIFFERING)
    check(session, scorer(), scorer_feeds())
    onnx.save(scorer(), path)
    check(session, scorer(), DIFFERING)


def test_a_file_without_a_general_graph_says_what_to_do(tmp_path):
    sections = sections_of(in_form("stcm", scorer(), tmp_path))
    del sections["general.graph"], sections["axes"]
    stcm.write(tmp_path / "old.stcm", sections)
    session = npu.InferenceSession(tmp_path / "old.stcm")
    check(session, scorer(), scorer_feeds())
    with pytest.raises(InputError, match=r'axis "batch" is 2 .* compile its ONNX file again'):
        session.run(None, DIFFERING)


def test_the_general_graph_of_another_model_is_damage(tmp_path):
    foreign = sections_of(in_form("stcm", masked(), tmp_path))["general.graph"]
    sections = sections_of(in_form("stcm", scorer(), tmp_path))
    stcm.write(tmp_path / "m.stcm", sections | {"general.graph": foreign})
    with pytest.raises(InputError, match="damaged"):
        npu.InferenceSession(tmp_path / "m.stcm").run(None, DIFFERING)


def test_a_general_graph_that_cannot_be_compiled_costs_only_its_own_requests(monkeypatch, tmp_path):
    def import_only_tied(*arguments, usual=from_onnx.import_model):
        if not arguments[-1]:
            raise ModelError("too complex")
        return usual(*arguments)

    monkeypatch.setattr(from_onnx, "import_model", import_only_tied)
    for form in ("onnx", "compiled", "stcm"):
        session = npu.InferenceSession(in_form(form, scorer(), tmp_path))
        check(session, scorer(), scorer_feeds())
        with pytest.raises(InputError, match="export it with a different name"):
            session.run(None, DIFFERING)


def test_shapes_given_to_the_compiler_untie_only_the_axes_that_differ():
    feeds = scorer_feeds((2, 3), (2, 5))
    compiled = npu.compile(scorer(), shapes={name: x.shape for name, x in feeds.items()})
    assert compiled.programs
    assert keeps_rows_independent(compiled.graph)
    for each in (feeds, DIFFERING):
        check(npu.InferenceSession(compiled), scorer(), each)


@pytest.mark.parametrize("samples", [scorer_feeds((4, 9), (4, 9)), scorer_feeds((4, 9), (4, 7))])
def test_a_calibrated_model_takes_axes_that_differ_and_so_does_calibration(samples):
    session = npu.InferenceSession(npu.compile(scorer(), "int8", calibration=samples))
    (expected,) = oracle(scorer(), DIFFERING)
    np.testing.assert_allclose(session.run(None, DIFFERING)[0], expected, atol=0.5)


def test_a_batch_split_runs_axes_that_differ_whole():
    session = npu.InferenceSession(scorer(), clusters=2)
    for feeds in (scorer_feeds((4, 3), (4, 3)), scorer_feeds((4, 3), (1, 3))):
        check(session, scorer(), feeds)


def test_a_split_by_layers_takes_axes_that_differ(use_card):
    use_card(replace(SMALL_DDR, ddr_bytes=2 * SMALL_DDR.ddr_bytes))
    model = tower()
    model.graph.input.append(onnx.helper.make_tensor_value_info("bias", 1, ["batch", WIDTH]))
    model.graph.node[-1].input[1] = "bias"
    feeds = {"x": normal(3, WIDTH), "bias": normal(1, WIDTH)}
    check(npu.InferenceSession(model, "fp16", clusters=4), model, feeds, "fp16")


def test_the_general_graph_in_a_file_has_its_kernels(tmp_path):
    m = ModelBuilder()
    a, b = m.input("a", ["n", 32]), m.input("b", ["n", 32])
    model = m.build(m.Softmax(m.Concat(a, b, axis=0), domain="com.example"))
    npu.compile(model, kernels=softmax).save(tmp_path / "m.stcm")
    feeds = {"a": normal(2, 32), "b": normal(3, 32, seed=1)}
    (y,) = npu.InferenceSession(tmp_path / "m.stcm").run(None, feeds)
    np.testing.assert_array_equal(y, softmax(np.concatenate(list(feeds.values()))))
