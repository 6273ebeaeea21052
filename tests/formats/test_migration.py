"""Graphs of .stcm format 1, in which `half` only allowed a tensor to be rounded."""

import json
from pathlib import Path

import numpy as np
import pytest

import npu
from npu.compiler.analysis.sensitivity import is_product
from npu.isa.storage import stcm
from npu.runtime.load import load_model
from tests.formats.stcm_files import format_of, sections_of, tensors_of

FOLDER = Path(__file__).parent / "stcm-1"
each_file = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.stcm")), ids=lambda x: x.stem)


def stored_nodes(path):
    return json.loads(sections_of(path)["graph"])["nodes"]


def test_only_the_tensors_between_products_stay_rounded():
    path = FOLDER / "fp16.stcm"
    assert "y" in {node["origin"] for node in stored_nodes(path) if node.get("half")}
    graph = npu.compile(path).graph
    first, last = filter(is_product, graph.nodes)
    assert (first.inputs[0].half, last.inputs[0].half) == (False, True)  # One copies the input.
    computed = {node.origin for node in graph.nodes if node.half and node.function}
    assert computed == {"relu1", "tanh3"}


@each_file
def test_no_tensor_is_rounded_that_the_file_kept_in_fp32(path):
    allowed = {node["origin"] for node in stored_nodes(path) if node.get("half")}
    assert {node.origin for node in npu.compile(path).graph.nodes if node.half} <= allowed


def test_the_casts_of_a_calibrated_model_saturate_and_count_what_they_clip():
    path = FOLDER / "int8.stcm"
    assert "saturate" not in {node["attributes"].get("function") for node in stored_nodes(path)}
    compiled = npu.compile(path)
    products = filter(is_product, compiled.graph.nodes)
    assert [node.inputs[0].function for node in products] == ["saturate"] * 2
    model = load_model(compiled)
    model.run({"x": np.full((1, 32), 1e6, np.float32)})
    assert model.guard.quantised == 64
    assert model.guard.clipped >= 32


@each_file
def test_saving_it_again_gives_the_newest_format_with_the_same_graph_and_answers(path, tmp_path):
    old, again = npu.compile(path), tmp_path / "again.stcm"
    old.save(again)
    assert (format_of(path), format_of(again)) == (1, stcm.FORMAT_VERSION)
    assert json.loads(sections_of(again)["graph"])["version"] == 2
    assert sections_of(again)["weights"] == sections_of(path)["weights"]
    new = npu.compile(again)
    assert (new.precision, str(new.graph)) == (old.precision, str(old.graph))
    sessions = npu.InferenceSession(path), npu.InferenceSession(again)
    feeds = tensors_of(path, sessions[0].get_inputs())
    for before, after in zip(*(each.run(None, feeds) for each in sessions), strict=True):
        np.testing.assert_array_equal(after, before, strict=True)
