"""ONNX's own node tests through `npu.onnx_backend`, and a verdict on each.

python -m tests.conformance.node_cases [PATTERN]    lists those that do not pass
python -m tests.conformance.node_cases --peer       the same for ONNX Runtime
"""

import re
import sys
import warnings
from collections import Counter
from enum import StrEnum, auto
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import npu
from npu.compiler.ir.element_types import EmulatedType, type_of
from npu.isa.dtypes import DType

NOT_TENSORS = onnx.TensorProto.UNDEFINED  # What a sequence or an optional has for a tensor type.
# How far rounding alone can take an output, as a share of its largest element.
ROUNDING, HALF_ROUNDING = 1e-5, 1e-2
HALVES = (EmulatedType.FP16, EmulatedType.BF16)
BF16_RTOL = 2**-6  # What ONNX's own runner allows for that type.


class Verdict(StrEnum):
    PASSED = auto()
    ROUNDING = auto()
    REFUSED = auto()
    RANDOM = auto()  # Of the right type and shape. No runtime can match its values.
    WRONG = auto()


def _is_counted(case):
    graph = case.model.graph
    types = {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)}
    default_domain = all(node.domain in ("", "ai.onnx") for node in graph.node)
    return NOT_TENSORS not in types and default_domain and "training" not in case.name


@cache
def cases():
    """Those of the default domain whose inputs and outputs are tensors, training aside."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None) if _is_counted(case)}


def as_arrays(values):
    as_array = onnx.numpy_helper.to_array
    return [as_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values]


def judge(case, run=npu.onnx_backend.run_model, refusal=npu.NpuError):
    """A verdict and its reason. Any exception but a refusal goes through."""
    verdict = Verdict.PASSED, ""
    for inputs, expected in case.data_sets:
        try:
            outputs = run(case.model, as_arrays(inputs))
        except refusal as error:
            return Verdict.REFUSED, str(error)
        for actual, wanted in zip(outputs, as_arrays(expected), strict=True):
            if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
                return (
                    Verdict.WRONG,
                    f"{actual.dtype}{actual.shape}, not {wanted.dtype}{wanted.shape}",
                )
            is_bf16 = type_of(wanted.dtype) is EmulatedType.BF16
            if _agree(actual, wanted, max(case.rtol, BF16_RTOL * is_bf16), case.atol):
                continue
            if any(
                node.op_type.startswith(("Random", "Bernoulli")) for node in case.model.graph.node
            ):
                return Verdict.RANDOM, ""
            share = HALF_ROUNDING if type_of(wanted.dtype) in HALVES else ROUNDING
            wide = wanted.astype(np.float64) if _is_rounded(wanted) else np.zeros(0)
            scale = float(np.abs(wide).max(initial=0, where=np.isfinite(wide)))
            if not _agree(actual, wanted, 0, share * scale):
                return Verdict.WRONG, f"{actual.ravel()[:6]}, not {wanted.ravel()[:6]}"
            verdict = Verdict.ROUNDING, ""
    return verdict


def _is_rounded(tensor):
    return type_of(tensor.dtype) in (DType.FP32, DType.FP64, *HALVES)


def _agree(actual, wanted, rtol, atol):
    """Floats of 8 bits or fewer must be equal."""
    if type_of(wanted.dtype).in_registers.kind != "f":
        return np.array_equal(actual, wanted)
    wide = (each.astype(np.float64) for each in (actual, wanted))
    return np.allclose(*wide, *((rtol, atol) if _is_rounded(wanted) else (0, 0)), equal_nan=True)


def _run_peer(model, inputs):
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {x.name: y for x, y in zip(model.graph.input, inputs, strict=True)})


if __name__ == "__main__":
    argument, verdicts = "".join(sys.argv[1:]), Counter()
    peer = (_run_peer, Exception) if argument == "--peer" else ()
    for name, each in cases().items():
        if peer or re.search(argument, name):
            found, reason = judge(each, *peer)
            verdicts[found] += 1
            if found is not Verdict.PASSED:
                print(f"{found:9}{name}: {reason[:300]}")
    print(", ".join(f"{count} {found}" for found, count in verdicts.items()))
