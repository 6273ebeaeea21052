"""Nodes may be listed in any order, although ONNX asks for a topological one."""

import random

import numpy as np
import onnx.parser
import pytest

import npu
from npu.compiler.frontend.topology import NodeSorter
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle

HEADER = '<ir_version: 9, opset_import: ["": 18, "local": 1]>'
NESTED = f"""{HEADER}
    main (float[n, 4] x, bool c) => (float[n, 4] y) {{
        a = Relu (x)
        b = local.F (a)
        z = If (c) <
            then_branch = t () => (float[n, 4] y) {{ p = Neg (b) q = Exp (p) y = Add (q, x) }},
            else_branch = e () => (float[n, 4] r) {{
                r = If (c) <then_branch = u () => (float[n, 4] s) {{ s = Abs (x) }},
                            else_branch = v () => (float[n, 4] t) {{ t = Sin (a) }}>
            }}>
        y = Mul (z, x)
    }}
    <domain: "local", opset_import: ["": 18]>
    F (p) => (s) {{ q = Tanh (p) r = Neg (q) s = Sub (r, p) }}
"""


def parse(body):
    return onnx.parser.parse_model(f"{HEADER} main (float[2] x) => (float[2] y) {{ {body} }}")


def shuffle(nodes, rng):
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                shuffle(attribute.g.node, rng)
    nodes.sort(key=lambda _: rng.random())


def test_an_input_cast_may_be_listed_last_as_fp16_converters_do():
    m = ModelBuilder()
    half = m.Cast(m.input("x", [2, 4]), to=onnx.TensorProto.FLOAT16)
    model = m.build(m.Cast(m.MatMul(half, normal(4, 3).astype(np.float16)), to=1))
    feeds = {"x": normal(2, 4)}
    expected = npu.InferenceSession(model).run(None, feeds)
    model.graph.node.append(model.graph.node.pop(0))
    np.testing.assert_array_equal(npu.InferenceSession(model).run(None, feeds), expected)


@pytest.mark.parametrize("seed", range(8))
def test_graphs_subgraphs_and_functions_may_all_be_shuffled(seed):
    original, model = (onnx.parser.parse_model(NESTED) for _ in range(2))
    for body in (model.graph, *model.functions):
        shuffle(body.node, random.Random(seed))
    before = model.SerializeToString()
    session = npu.InferenceSession(model, executor="reference")
    for condition in (True, False):
        feeds = {"x": normal(3, 4), "c": np.array(condition)}
        assert_close(session.run(None, feeds), oracle(original, feeds))
    assert model.SerializeToString() == before


def test_sorted_nodes_keep_their_order():
    model = parse("a = Neg (x) b = Abs (a) c = Exp (x) y = Add (b, c)")
    nodes = NodeSorter().sorted(model.graph.node, {"x"})
    assert [name for name, _ in nodes] == ["Neg#0", "Abs#1", "Exp#2", "Add#3"]


def test_a_node_without_a_name_is_called_after_its_position_in_the_file():
    with pytest.raises(npu.NpuError, match='node "Softmax#0"'):
        npu.compile(parse("y = Softmax <axis = 3> (a) a = Neg (x)"))
    graph = npu.compile(parse("y = Exp (a) a = Neg (x)"), "fp16", keep_fp32=["Neg#1"]).graph
    assert [node.origin for node in graph.nodes] == ["x", "Neg#1", "Exp#0"]


@pytest.mark.parametrize("body", ["[n] y = Add (x, y)", "[n] a = Add (x, y) y = Neg (a)"])
def test_a_cycle_is_rejected_with_one_of_its_nodes(body):
    with pytest.raises(npu.NpuError, match='node "n" depends on its own output'):
        npu.compile(parse(body))
