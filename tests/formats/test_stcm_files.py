"""Files of earlier releases run, and those of later ones are refused by their version."""

import json
import re
import struct

import ml_dtypes
import numpy as np
import pytest

import npu
from npu.compiler.storage import graph_format
from npu.isa.storage import stcm
from npu.runtime.load import load_model
from npu.tokenising.tokeniser import Tokeniser
from tests.formats.stcm_files import (
    DECODERS,
    EVERY_FILE,
    FILES,
    WITH_EDGE,
    WITH_GENERAL_KERNELS,
    format_of,
    sections_of,
    tensors_of,
)
from tests.formats.write_decoders import TEXT
from tests.support.checkpoints import logits_of
from tests.support.onnx_models import TOLERANCE, assert_close, normal, relative_error
from tests.support.paths import REPOSITORY

# The int8 file's answer is that of its source in FP32. Quantising it cost 0.7e-2.
INT8_TOLERANCE = 1e-2
# The decoders' answer is that of their checkpoint. Quantising it cost 3.3e-2.
DECODER_TOLERANCE = {"bf16": 1e-5, "int8": 4e-2}


def check_answers(model, path, executor):
    session = npu.InferenceSession(model, executor=executor)
    outputs = session.run(None, tensors_of(path, session.get_inputs()))
    expected = tensors_of(path, session.get_outputs()).values()
    if (precision := sections_of(path)["precision"].decode()) in TOLERANCE:
        assert_close(outputs, expected, precision)
    else:
        assert max(map(relative_error, outputs, expected)) < INT8_TOLERANCE


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_an_old_file_gives_its_answers_with_or_without_its_programs(path, tmp_path):
    check_answers(path, path, "jit")
    lasting = {k: v for k, v in sections_of(path).items() if not k.startswith("programs.")}
    stcm.write(tmp_path / "m.stcm", lasting | {"programs.0": b"\xff of another release"})
    check_answers(tmp_path / "m.stcm", path, "reference")


def test_an_old_file_keeps_its_strings_labels_and_bf16_input():
    session = npu.InferenceSession(WITH_EDGE)
    x = np.array([[0.25, 0.75], [3e38, -1]], ml_dtypes.bfloat16)
    scores, labels = session.run(None, {"x": x, "s": np.array(["a", "other"], object)})
    assert scores == [dict(zip(("cat", "dog"), row, strict=True)) for row in x.tolist()]
    assert labels.tolist() == ["dog", "none"]
    assert session.get_modelmeta().producer_name == "fixture"


@pytest.mark.parametrize("rows_of_y", [3, 5])
def test_an_old_files_kernels_run_whether_or_not_axes_of_one_name_differ(rows_of_y):
    feeds = {"x": normal(3, 32), "y": normal(rows_of_y, 32, seed=1)}
    outputs = npu.InferenceSession(WITH_GENERAL_KERNELS).run(None, feeds)
    for output, given in zip(outputs, feeds.values(), strict=True):
        np.testing.assert_array_equal(output, 2 * given, strict=True)


@pytest.mark.parametrize("path", DECODERS, ids=lambda path: path.stem)
def test_an_old_language_model_gives_its_logits_and_has_its_tokeniser(path):
    compiled = npu.compile(path)
    with np.load(path.with_name("answers.npz")) as answers:
        tokens, expected = answers["tokens"].tolist(), answers["logits"]
    model = load_model(compiled, threads=1)
    logits = logits_of(model, compiled.decoder, tokens, [len(tokens) - 2, 1, 1])
    assert relative_error(logits[-len(expected) :], expected) < DECODER_TOLERANCE[path.stem]
    assert Tokeniser(compiled.files).decode(tokens) == TEXT


def test_the_old_files_have_all_that_this_release_writes(tmp_path):
    """Something new needs a new version of the format, and a file that has it."""
    files = [sections_of(path) for path in EVERY_FILE]
    nodes = [node for each in files for node in json.loads(each["graph"])["nodes"]]
    assert {node["op"] for node in nodes} == graph_format._CLASSES.keys()
    attributes = {(node["op"], name) for node in nodes for name in node["attributes"]}
    for path in EVERY_FILE:
        npu.compile(path).save(tmp_path / "again.stcm")
        again = sections_of(tmp_path / "again.stcm")
        assert {x for x in again if "programs." not in x} <= set().union(*files)
        for node in json.loads(again["graph"])["nodes"]:
            assert {(node["op"], name) for name in node["attributes"]} <= attributes


def test_there_is_an_old_file_of_every_format_and_with_every_section_in_the_manual():
    assert set(map(format_of, EVERY_FILE)) == set(range(1, stcm.FORMAT_VERSION + 1))
    page = (REPOSITORY / "docs/internals/stcm.md").read_text()
    cells = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    listed = {name for cell in cells for name in re.findall(r"`([a-z.:]+)", cell)}
    names = {name for path in EVERY_FILE for name in sections_of(path)}
    assert {re.sub(r"(?<=:).*|\d+$", "", name) for name in names} == listed


@pytest.mark.parametrize("rest", [slice(12, None), slice(0)], ids=["alike", "unlike"])
def test_a_newer_file_is_refused_by_its_version_whatever_follows_that(rest):
    newer = stcm.FORMAT_VERSION + 1
    data = stcm.MAGIC + struct.pack("<I", newer) + FILES[0].read_bytes()[rest].ljust(64)
    with pytest.raises(npu.NpuError, match=rf"format {newer}, .* upgrade stream-npu"):
        npu.InferenceSession(data)
