"""Models of one com.microsoft operator, and an elementwise comparison with ONNX Runtime."""

import numpy as np
from onnx import helper

import npu
from tests.support.onnx_models import ModelBuilder, oracle

DOMAIN = "com.microsoft"


def built(m, *outputs):
    model = m.build(*outputs)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return model


def single(op_type, *operands, outputs=1, domain=DOMAIN, opset=17, **attributes):
    """A model and its feeds. An operand is a constant, None, or a pair of a feed and its axes.

    `outputs` is their number, or the positions of those that the node names.
    """
    m, feeds, names = ModelBuilder(opset), {}, []
    for number, each in enumerate(operands):
        if isinstance(each, tuple):
            array, axes = each
            declared = [int(x) if x.isdigit() else x for x in axes.split()]
            feeds[each := m.input(f"x{number}", declared, array.dtype)] = array
        names.append("" if each is None else each)
    wanted = range(outputs) if isinstance(outputs, int) else outputs
    m.node(op_type, *names, outputs=max(wanted) + 1, name="fused", domain=domain, **attributes)
    model = built(m, *(f"fused:{n}" for n in wanted))
    (node,) = model.graph.node
    node.output[:] = [name if n in wanted else "" for n, name in enumerate(node.output)]
    return model, feeds


def run(model, feeds):
    return npu.InferenceSession(model).run(None, feeds)


def assert_alike(outputs, expected, tolerance=1e-5):
    """The tolerance is a share of each tensor's largest element."""
    for actual, wanted in zip(outputs, expected, strict=True):
        limit = tolerance * max(np.abs(wanted).max(initial=0), 1)
        np.testing.assert_allclose(actual, wanted, 0, limit, equal_nan=False, strict=True)


def check(model, feeds, tolerance=1e-5):
    assert_alike(run(model, feeds), oracle(model, feeds), tolerance)
