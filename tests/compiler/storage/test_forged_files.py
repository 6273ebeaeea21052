"""Files with a right checksum that no compiler wrote. tests/fuzz/ looks for more."""

import json

import numpy as np
import pytest

import npu
from npu.compiler.compiled import _PROGRAMS_SECTION
from npu.compiler.storage.checks import MAX_NESTING
from npu.errors import ModelError, ProgramError
from npu.isa.storage import stcm
from npu.runtime.execution import flow
from npu.tools.inspect import inspect
from tests.formats.stcm_files import sections_of
from tests.support.onnx_models import normal, small_classifier

FEEDS = {"x": np.ones(2, np.float32)}


def node(op, *inputs, **attributes):
    return {"op": op, "attributes": attributes, "inputs": inputs, "origin": op, "half": False}


X = node("input", name="x", dtype="float32", shape=["n"])
TRUE = node("constant", dtype="bool", stored="bool", shape=[], address=0)
LENGTH = node("sizes", values=[2], dtype="int64", shape=[1])


def session_of(folder, nodes, outputs=None):
    inputs = [number for number, each in enumerate(nodes) if each["op"] == "input"]
    outputs = {"y": len(nodes) - 1} if outputs is None else outputs
    graph = json.dumps({"nodes": nodes, "inputs": inputs, "outputs": outputs}).encode()
    sections = {"precision": b"fp32", "level": b"3", "graph": graph, "weights": b"\1"}
    stcm.write(folder / "m.stcm", sections)
    return npu.InferenceSession(folder / "m.stcm", executor="reference")


def nested(depth):
    nodes = [TRUE, X]
    for last in range(1, 2 * depth, 2):
        nodes.append(node("branch", 0, last, 1, count=1))
        nodes.append(node("result", last + 1, position=0, dtype="float32", shape=["n"]))
    return nodes


GRAPHS = {
    "no output": ([X], {}),
    "two inputs of one name": ([X, X],),
    "a formula as an input's length": ([node("input", name="x", dtype="bool", shape=["2*n"])],),
    "an unknown symbol": ([X, node("iota", size="m")],),
    "an input's symbol defined again": ([X, LENGTH, node("measure", 1, symbols=["n"])], {"y": 0}),
    "a formula too deep to parse": ([X, node("iota", size="-" * 19_000 + "n")],),
    "a formula whose end is too far": ([X, node("iota", size="n" + " " * 20_000 + "+ 1")],),
    "a measure as an output": ([X, LENGTH, node("measure", 1, symbols=["m"])],),
    "a branch as an operand": ([*nested(1), node("elementwise", 2, function="not")],),
    "branches too deep": (nested(MAX_NESTING + 1),),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_that_breaks_a_rule_is_damage(name, tmp_path):
    with pytest.raises(ModelError, match="its graph is malformed"):
        session_of(tmp_path, *GRAPHS[name])


def test_the_deepest_branches_that_open_also_run(tmp_path):
    assert session_of(tmp_path, nested(MAX_NESTING)).run(None, FEEDS)[0].tolist() == [1, 1]


def test_a_scan_of_empty_items_is_bounded_like_a_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(flow, "MAX_TRIPS", 10)
    nodes = [
        node("input", name="x", dtype="float32", shape=["n", 0]),
        node("sizes", values=["n"], dtype="int64", shape=[]),
        node("parameter", name="trip", dtype="int64", shape=[]),
        TRUE,
        node("parameter", name="goes on", dtype="bool", shape=[]),
        node("parameter", name="item", dtype="float32", shape=[0]),
        node("loop", 1, 2, 3, 4, 4, 0, 5, carried=1, scanned=1, collected=0),
        node("result", 6, position=0, dtype="bool", shape=[]),
    ]
    with pytest.raises(npu.NpuError, match="does not end within 10 trips"):
        session_of(tmp_path, nodes).run(None, {"x": np.empty((2**40, 0), np.float32)})


@pytest.mark.parametrize("length", ["n - 9", "floordiv(1, n - 2)", f"{2**70}*n"])
def test_the_stack_of_no_trips_must_have_a_shape(length, tmp_path):
    nodes = [
        X,
        node("sizes", values=[0], dtype="int64", shape=[]),
        node("parameter", name="trip", dtype="int64", shape=[]),
        TRUE,
        node("parameter", name="goes on", dtype="bool", shape=[]),
        node("loop", 1, 2, 3, 4, 4, 0, carried=1, scanned=0, collected=1),
        node("result", 5, position=1, dtype="float32", shape=[0, length]),
    ]
    with pytest.raises(npu.NpuError, match="is no shape"):
        session_of(tmp_path, nodes).run(None, FEEDS)


@pytest.fixture
def forge(tmp_path):
    """`forge(change)` gives a classifier's file, once `change` has had its stored program."""

    def forged(change):
        npu.compile(small_classifier(), shapes={"x": (2, 3, 8, 8)}).save(path := tmp_path / "m")
        sections = sections_of(path)
        change(*(programs := json.loads(sections[_PROGRAMS_SECTION])))
        stcm.write(path, sections | {_PROGRAMS_SECTION: json.dumps(programs).encode()})
        return path

    return forged


@pytest.mark.parametrize(
    "change",
    [
        lambda program: program["outputs"][0][3].reverse(),
        lambda program: program["inputs"][0][3].pop(),
        lambda program: program["inputs"].clear(),
        lambda program: program.update(weights_bytes=2**30),
    ],
)
def test_a_program_that_does_not_suit_its_graph_is_made_again(forge, change):
    [actual], [expected] = (
        npu.InferenceSession(model, executor="reference").run(None, {"x": normal(2, 3, 8, 8)})
        for model in (forge(change), small_classifier())
    )
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda program: program["phases"][0].update(group=2**40), ModelError),
        (lambda program: program["groups"][0].update(sources=[-1]), ModelError),
        (lambda program: program["groups"][0]["tensors"][0].update(size_bytes=9**400), ModelError),
        (lambda program: program.update(ddr_bytes=2**70, foreign_bytes=2**70), ProgramError),
        (lambda program: program["kinds"][3][0]["target"][3].clear(), ProgramError),
    ],
)
def test_a_wrong_program_is_neither_run_nor_listed(forge, change, error):
    for use in (npu.InferenceSession, inspect):
        with pytest.raises(error):
            use(forge(change))
