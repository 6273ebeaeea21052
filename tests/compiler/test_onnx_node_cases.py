"""ONNX's own test cases for the operators that the frontend has."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import npu
from npu.compiler.frontend.importer import OLDEST_OPSET, OPERATORS
from npu.isa.dtypes import DType

PLAIN_TYPES = {dtype.numpy for dtype in DType}
# The operands, by position, that give shapes or axes and so must be constants.
STATIC_OPERANDS = {
    **dict.fromkeys(["Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split"], (1,)),
    **dict.fromkeys([name for name in OPERATORS if name.startswith("Reduce")], (1,)),
    "ConstantOfShape": (0,),
    "Dropout": (2,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
}
# What docs/models.md lists as unsupported, by words in a case's name.
REFUSED = ("training", "with_argmax", "edge_pad", "reflect", "wrap", "negative_pad_axes")
LEFT_OUT = (
    # These want log(1 + 1e-18) to be 1e-18, which the sum in a log-softmax rounds away.
    "logsoftmax_small_log_probability",
    # This averages over what overhangs the padding too. ONNX Runtime does not, and neither do we.
    "dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def is_plain(case):
    tensors = [as_array(each) for part in case.data_sets[0] for each in part]
    graph = case.model.graph
    return (
        [(node.op_type in OPERATORS, node.domain) for node in graph.node] == [(True, "")]
        and not any(word in case.name for word in LEFT_OUT)
        and all(each.type.HasField("tensor_type") for each in graph.input)
        and all(getattr(each, "dtype", object) in PLAIN_TYPES for each in tensors)
    )


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = {case.name: case for case in collect_testcases(None) if is_plain(case)}


def run(case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    # A case has the opset in which its operator last changed, which may be before the oldest.
    model.opset_import[0].version = max(model.opset_import[0].version, OLDEST_OPSET)
    values = (np.asarray(as_array(each)) for each in case.data_sets[0][0])
    feeds = dict(zip((each.name for each in model.graph.input), values, strict=True))
    for node in model.graph.node:
        for position, name in enumerate(node.input):
            if position in STATIC_OPERANDS.get(node.op_type, ()) and name in feeds:
                model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
    return npu.InferenceSession(model, "fp32").run(None, feeds)


def test_every_operator_has_a_case():
    assert {node.op_type for case in CASES.values() for node in case.model.graph.node} == {
        *OPERATORS
    }


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case = CASES[name]
    if any(word in name for word in REFUSED):
        with pytest.raises(npu.NpuError, match="support"):
            run(case)
        return
    for actual, expected in zip(run(case), map(as_array, case.data_sets[0][1]), strict=True):
        np.testing.assert_allclose(actual, expected, case.rtol, case.atol, strict=True)
