"""The shape of an If's result is that of the arm that is taken, or else the run is rejected."""

import numpy as np
import pytest

import npu
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle

NARROW, WIDE = {"x": normal(2, 1)}, {"x": normal(2, 3)}


def squeezed_if_one(m, x="x", axes=(1,)):
    is_one = m.Equal(m.Gather(m.Shape(x), 1), 1)
    squeezed, same = m.subgraph(lambda g: [g.Squeeze(x, axes)]), m.subgraph(lambda g: [x])
    return m.If(is_one, then_branch=squeezed, else_branch=same, name="if")


def in_a_branch(m, write):
    is_tall = m.Greater(m.Gather(m.Shape("x"), 0), 0)
    arms = (m.subgraph(lambda g: [write(g)]), m.subgraph(lambda g: [write(g)]))
    return m.If(is_tall, then_branch=arms[0], else_branch=arms[1])


def in_a_loop(m, write):
    body = m.subgraph(lambda g, _, going: [going, write(g)], ([], np.int64), ([], bool))
    return m.Loop(2, np.array(True), body=body)


@pytest.fixture
def opened(tmp_path):
    def open_saved(write):
        m = ModelBuilder()
        m.input("x", ["n", "m"])
        model = m.build(write(m))
        npu.compile(model, "fp32").save(tmp_path / "m.stcm")
        return model, npu.InferenceSession(tmp_path / "m.stcm")

    return open_saved


def read_in_a_branch(m):
    y = squeezed_if_one(m)
    return in_a_branch(m, lambda g: g.Size(y))


@pytest.mark.parametrize(
    "write",
    [
        lambda m: m.Shape(squeezed_if_one(m)),
        lambda m: m.Shape(squeezed_if_one(m), start=-1),
        lambda m: m.Shape(squeezed_if_one(m), end=-1),
        lambda m: m.Size(squeezed_if_one(m)),
        lambda m: m.Size(m.Shape(squeezed_if_one(m))),
        lambda m: in_a_loop(m, lambda g: g.Size(squeezed_if_one(g))),
        read_in_a_branch,
    ],
)
def test_a_result_of_which_only_the_shape_is_read_may_have_either_rank(opened, write):
    model, session = opened(write)
    for feeds in (NARROW, WIDE):
        assert_close(session.run(None, feeds), oracle(model, feeds), "fp32")


def test_a_result_that_may_be_a_scalar_has_a_size(opened):
    model, session = opened(lambda m: m.Size(squeezed_if_one(m, axes=(0, 1))))
    for feeds in ({"x": normal(1, 1)}, WIDE):
        assert_close(session.run(None, feeds), oracle(model, feeds), "fp32")


def through_a_node(m):
    return m.Shape(m.Relu(squeezed_if_one(m)))


@pytest.mark.parametrize(
    "write",
    [
        through_a_node,
        lambda m: m.Size(through_a_node(m)),
        lambda m: m.Add("x", m.Cast(m.Size(m.Neg(squeezed_if_one(m))), to=1)),
        lambda m: in_a_branch(m, through_a_node),
        lambda m: m.Shape(in_a_branch(m, through_a_node)),
        lambda m: in_a_loop(m, through_a_node),
        lambda m: m.Shape(in_a_loop(m, through_a_node)),
    ],
)
def test_a_shape_that_is_folded_from_one_arm_rejects_a_run_that_takes_the_other(opened, write):
    model, session = opened(write)
    assert_close(session.run(None, NARROW), oracle(model, NARROW), "fp32")
    with pytest.raises(npu.NpuError, match='if": these inputs take a branch that cannot be'):
        session.run(None, WIDE)


def test_the_shape_of_a_squeeze_without_axes_is_checked(opened):
    model, session = opened(lambda m: m.Shape(m.Squeeze("x")))
    assert_close(session.run(None, WIDE), oracle(model, WIDE), "fp32")
    with pytest.raises(npu.NpuError, match="a length of one would change the rank"):
        session.run(None, NARROW)
