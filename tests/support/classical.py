"""Models of one `ai.onnx.ml` node, seeded random forests, and an element-by-element comparison."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import npu
from tests.support.onnx_models import ModelBuilder

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
# Features and thresholds come from so few values that they are often equal.
NUMBERS = [-np.inf, -2, -1, -1e-45, -0.0, 0, 1e-45, 0.1, 1, 1 + 2**-23, 2, 3, np.inf]


def one_node(op_type, x, *constants, version=3, shape=None, **attributes):
    """Its input `x` has the type of this array, and any number of rows."""
    m = ModelBuilder()
    name = m.input("x", shape or ["rows", *x.shape[1:]], x.dtype)
    attributes = {
        key: value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in attributes.items()
        if not (isinstance(value, list | np.ndarray) and len(value) == 0)
    }
    count = 2 if op_type.endswith("Classifier") else 1
    outputs = m.node(op_type, name, *constants, outputs=count, domain="ai.onnx.ml", **attributes)
    model = m.build(*(outputs if count > 1 else [outputs]))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", version))
    return model


def tensor(values, dtype):
    return numpy_helper.from_array(np.array(values, dtype))


def single_threaded(model):
    """With more threads, ONNX Runtime adds a forest's votes in another order."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_same(outputs, expected):
    """Floats within 1e-4, and all else equal. A list of dicts is what ZipMap gives."""
    for actual, wanted in zip(outputs, expected, strict=True):
        if isinstance(wanted, list):
            assert [list(row) for row in actual] == [list(row) for row in wanted]
            actual, wanted = (np.array([[*row.values()] for row in x]) for x in (actual, wanted))
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4, strict=True)
        else:
            np.testing.assert_array_equal(actual, wanted, strict=True)


def check(model, feeds, **options):
    """Compare with ONNX Runtime. An array is the input `x`."""
    feeds = feeds if isinstance(feeds, dict) else {"x": feeds}
    outputs = npu.InferenceSession(model, **options).run(None, feeds)
    assert_same(outputs, single_threaded(model).run(None, feeds))
    return outputs


def random_rows(random, features, dtype=np.float32, rows=40):
    values = [-2, -1, 0, 1, 2, 3] if np.dtype(dtype).kind == "i" else [*NUMBERS, np.nan]
    return random.choice(values, (rows, features)).astype(dtype)


def random_forest(random, prefix, weights_of, *, trees=5, depth=4, features=3, modes=MODES):
    """The older operators' attributes. `weights_of(tree)` gives a leaf's weight by target."""
    nodes, weights = [], []

    def grow(tree, number, levels):
        """Returns the next free number."""
        if levels == 0 or random.random() < 0.15:
            nodes.append([tree, number, "LEAF", 0, 0.0, 0, 0, 0])
            weights.extend((tree, number, *each) for each in weights_of(tree).items())
            return number + 1
        test = str(random.choice(modes)), int(random.integers(features)), random.choice(NUMBERS)
        nodes.append(node := [tree, number, *test, int(random.integers(2)), number + 1])
        node.append(grow(tree, number + 1, levels - 1))
        return grow(tree, node[-1], levels - 1)

    for tree in range(trees):
        grow(tree, 0, depth(tree) if callable(depth) else depth)
    names = "treeids nodeids modes featureids values missing_value_tracks_true"
    names = [f"nodes_{name}" for name in [*names.split(), "truenodeids", "falsenodeids"]]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*weights, strict=True)]
    return dict(zip(names, map(list, columns), strict=True))
