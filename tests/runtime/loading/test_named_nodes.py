"""Keeping nodes in FP32 and watching tensors, by their names."""

import random

import numpy as np
import onnx
import pytest

import npu
from npu.runtime.user_files.node_lists import node_names, write_node_list
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle, small_classifier
from tests.support.overflowing import LARGE, residual_network


def check_strictly(model, feeds, keep_fp32):
    session = npu.InferenceSession(model, "fp16", keep_fp32=keep_fp32, strict_fp16=True)
    assert_close(session.run(None, feeds), oracle(model, feeds), "fp16")


def test_a_kept_node_costs_only_the_products_that_read_it():
    def fp16_macs(*names):
        compiled = npu.compile(residual_network(4), "fp16", keep_fp32=names)
        return compiled.programs[0].totals.fp16_macs

    check_strictly(residual_network(), LARGE, ["residual"])
    assert fp16_macs() > fp16_macs("residual") > fp16_macs("residual", "down")


def test_a_kept_tensor_stays_fp32_wherever_it_is_copied():
    m = ModelBuilder()
    large = m.Mul(m.input("x", [4, 8]), 6e4, name="large")
    moved = m.Reshape(m.Transpose(m.Concat(large, large, axis=0)), [4, 16])
    check_strictly(m.build(m.MatMul(moved, normal(16, 4))), {"x": normal(4, 8)}, ["large"])


def test_a_node_that_was_merged_with_its_twin_can_be_kept():
    m = ModelBuilder()
    x = m.input("x", [4, 8])
    twins = [m.Mul(x, 6e4, name=name) for name in ("first", "second")]
    model = m.build(*(m.MatMul(each, normal(8, 4, seed=n)) for n, each in enumerate(twins)))
    check_strictly(model, {"x": normal(4, 8)}, ["second"])


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_every_tensor_can_be_watched_even_one_that_is_folded_away(precision):
    model, feeds = small_classifier(), {"x": normal(2, 3, 8, 8)}
    names = ["x", "c0", *(node.output[0] for node in model.graph.node)]
    session = npu.InferenceSession(model, precision, watch=names)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names[:-1])
    outputs = [each.name for each in model.graph.output]
    assert [each.name for each in session.get_outputs()] == outputs
    assert_close(session.run(outputs, feeds), oracle(model, feeds), precision)


def test_a_watched_tensor_may_be_beyond_fp16():
    session = npu.InferenceSession(residual_network(), "fp16", watch="residual:0", strict_fp16=True)
    assert session.run(["residual:0"], LARGE)[0].max() > np.finfo(np.float16).max


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_fp32": ["residul"]}, 'no such node; did you mean "residual"'),
        ({"keep_fp32": "absent.txt"}, "cannot read absent.txt: No such file"),
        ({"watch": ["residual:1"]}, 'no such tensor; did you mean "residual:0"'),
        ({"watch": ["residual"]}, 'that is a node, which gives "residual:0"'),
    ],
)
def test_a_wrong_name_gets_advice(options, message):
    with pytest.raises(npu.NpuError, match=message):
        npu.compile(residual_network(), **options)


def test_a_compiled_model_does_not_ignore_names():
    with pytest.raises(npu.NpuError, match="compiled already"):
        npu.InferenceSession(npu.compile(residual_network()), keep_fp32=["residual"])


def test_any_names_survive_their_file_and_an_editor_on_windows(tmp_path):
    rng, path = random.Random(0), tmp_path / "fix.txt"
    alphabet = 'a/#"\\ \t\r\n\0\x85\u2028\ufeffé'
    names = tuple("".join(rng.choices(alphabet, k=rng.randint(1, 4))) for _ in range(500))
    write_node_list(path, "A comment", names)
    assert node_names(path) == names
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n\r\n"))
    assert node_names(path) == names


@pytest.mark.parametrize(
    ("data", "message"), [(b'a\n"b', "fix.txt:2: expected one name"), (b"\xff", "is not UTF-8")]
)
def test_a_malformed_file_is_explained(tmp_path, data, message):
    (tmp_path / "fix.txt").write_bytes(data)
    with pytest.raises(npu.NpuError, match=message):
        node_names(tmp_path / "fix.txt")
