"""ONNX Runtime's quantisers, and its answers to what they write."""

import onnx
import onnxruntime
from onnxruntime import quantization

import npu

# With dynamic quantisation, a value that rounds the other way changes all that follow. So two
# runtimes' errors against FP32 are two samples of one noise, and may differ by this factor.
INT8_MARGIN = 1.05


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, runs):
        self._runs = iter(runs)

    def get_next(self):
        return next(self._runs, None)


def quantise_statically(source, target, runs, **settings):
    quantization.quantize_static(source, target, _Reader(runs), **settings)
    return target


def int8_oracle(model, feeds):
    return int8_oracle_session(model).run(None, feeds)


def int8_oracle_session(model):
    """With sums that do not saturate, as they would by default on AVX2."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def int8_share(model, feeds):
    """Of the MME's multiply-adds."""
    shapes = {name: x.shape for name, x in feeds.items()}
    totals = npu.compile(model, shapes=shapes).programs[-1].totals
    return totals.int8_macs / totals.macs
