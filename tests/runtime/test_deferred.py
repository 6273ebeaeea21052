"""Inputs with no declared rank, and initializers that a run may override."""

import gc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import npu
from npu import host
from npu.runtime import deferred
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle, oracle_session


def unranked():
    m = ModelBuilder()
    model = m.build(m.Add(m.input("x", None), m.Softmax(m.input("y", None)), name="z"))
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    return model


def with_defaults(ir_version=9):
    """The weights are large enough to be read from the file lazily."""
    m = ModelBuilder()
    product = m.MatMul(m.input("x", ["n", 80]), normal(80, 80))
    model = m.build(m.Reshape(m.Add(product, normal(80)), [-1, 2]))
    m.input("c0", [80, 80]), m.input("c1", ["width"]), m.input("c2", [2], np.int64)
    model.graph.input.extend(m.build().graph.input[1:])
    model.ir_version = ir_version
    return model


def described(session):
    groups = session.get_inputs(), session.get_overridable_initializers()
    return [[(each.name, each.type, each.shape) for each in group] for group in groups]


def test_an_input_with_no_rank_takes_any(monkeypatch):
    monkeypatch.setattr(deferred, "MAX_COMPILATIONS", 2)
    session, theirs = npu.InferenceSession(unranked()), oracle_session(unranked())
    assert described(session) == described(theirs)
    assert [(x.name, x.type, x.shape) for x in session.get_outputs()] == [
        ("z:0", "tensor(float)", [])
    ]
    for shapes in (((), (3,)), ((2, 3), (3,)), ((4, 5), (5,)), ((2,), (3, 2)), ((), (2,))):
        feeds = {k: np.asarray(normal(*shape)) for k, shape in zip("xy", shapes, strict=True)}
        assert_close(session.run(None, feeds), theirs.run(None, feeds))
    outputs = session.run(None, {"x": 1, "y": host.to_device(np.float32([0, 0]))})
    assert outputs[0].tolist() == [1.5, 1.5]
    with pytest.raises(npu.NpuError, match='missing input "y"'):
        session.run(None, {"x": normal(2)})


def test_an_unsupported_operator_is_rejected_before_any_rank_is_known():
    model = unranked()
    model.graph.node.append(helper.make_node("Unheard", ["x"], ["u"], domain="com.example"))
    with pytest.raises(npu.NpuError, match="Unheard"):
        npu.InferenceSession(model)


def test_an_initializer_is_overridden_for_one_run_though_the_file_has_gone(tmp_path):
    onnx.save(with_defaults(), path := tmp_path / "m.onnx")
    session, theirs = npu.InferenceSession(path), oracle_session(path)
    path.unlink()
    assert described(session) == described(theirs)
    others = {"c0": normal(80, 80, seed=1), "c1": normal(1), "c2": np.int64([4, -1])}
    for names in ([], ["c1"], [], ["c0", "c2"]):
        feeds = {"x": normal(2, 80), **{name: others[name] for name in names}}
        assert_close(session.run(None, feeds), theirs.run(None, feeds))
    with pytest.raises(npu.NpuError, match=r'input "c0": expected FP32 \[80,80\], got FP32 \[3\]'):
        session.run(None, {"x": normal(2, 80), "c0": normal(3)})


def test_the_initializers_of_an_old_file_are_constants():
    model, feeds = with_defaults(ir_version=3), {"x": normal(2, 80)}
    session = npu.InferenceSession(model)
    assert described(session) == described(oracle_session(model))
    assert_close(session.run(None, feeds), oracle(model, feeds))
    with pytest.raises(npu.NpuError, match='unknown input "c1"'):
        session.run(None, {**feeds, "c1": normal(80)})


def test_every_compilation_is_freed_with_the_session():
    gc.collect()
    free_bytes = host.get_device().free_bytes
    session = npu.InferenceSession(with_defaults())
    session.run(None, {"x": normal(2, 80), "c1": normal(80)})
    assert host.get_device().free_bytes < free_bytes
    del session
    assert host.get_device().free_bytes == free_bytes
