"""ONNX Runtime as both peers run it."""

import onnxruntime


def open_session(model_folder):
    """On the caller's thread alone: a pool would spin between runs, and be charged for it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model_folder / "1" / "model.onnx", options)
