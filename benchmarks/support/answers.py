"""What a case must answer and how much work that is, by ONNX Runtime without its rewrites."""

import json
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

from tests.support.onnx_models import TOLERANCE

LEAST_INT8_COSINE = 0.92  # As in the tests of INT8 models.


class Reference(NamedTuple):
    outputs: list
    macs: int
    is_for_int8: bool

    def judge(self, outputs, precision="fp32"):
        """The figure of the worst output, and whether it is good enough."""
        assert [x.shape for x in outputs] == [x.shape for x in self.outputs]
        if self.is_for_int8:
            least = np.min(list(map(_centred_cosine, outputs, self.outputs)))
            return f"{least:.3f}", least >= LEAST_INT8_COSINE
        worst = np.max(list(map(relative_error, outputs, self.outputs)))
        return f"{worst:.1e}", worst < TOLERANCE[precision]

    def check(self, outputs, whose, precision="fp32"):
        figure, is_right = self.judge(outputs, precision)
        if not is_right:
            measure = "cosine" if self.is_for_int8 else "relative L2"
            raise SystemExit(f"{whose}: a wrong answer, with a {measure} of {figure}")


def reference(case):
    """Always in FP32: for an INT8 case, of the model before it was quantised."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    # The profile gives the shapes at every node, but not those of packed weights.
    options.add_session_config_entry("session.disable_prepacking", "1")
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession((case.original or case).path, options)
        outputs = session.run(None, case.feeds)
        events = json.loads(Path(session.end_profiling()).read_text())
    nodes = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
    return Reference(outputs, sum(map(_macs, nodes)), case.is_int8)


def _macs(node):
    if node["op_name"] not in ("Conv", "MatMul", "Gemm"):
        return 0
    tensors = node["output_type_shape"] + node["input_type_shape"]
    result, left, right, *_ = (shape for tensor in tensors for shape in tensor.values())
    depths = {
        "Conv": math.prod(right[1:]),
        "MatMul": left[-1],
        "Gemm": math.prod(left) // result[0],
    }
    return math.prod(result) * depths[node["op_name"]]


def relative_error(found, expected):
    """Relative L2, but without `np.linalg`: its threads would spin on the cores being timed."""
    return np.sqrt(np.square(found - expected).sum() / np.square(expected).sum())


def _centred_cosine(a, b):
    a, b = a - a.mean(), b - b.mean()
    return (a * b).sum() / np.sqrt(np.square(a).sum() * np.square(b).sum())
