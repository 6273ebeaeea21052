"""The native handle that ONNX Runtime's own IOBinding class demands of any session.

optimum calls `onnxruntime.IOBinding(session)` for every session, though it uses the result only on
a GPU, and that constructor accepts nothing but a native session. So it gets one of a model with no
operators, made by the caller's copy of ONNX Runtime. It never sees the real model, and never runs.
"""

import sys

from npu.runtime.ort.options import PROVIDER

# Where the real class still is, once `onnxruntime.InferenceSession` has been replaced.
_MODULE = "onnxruntime.capi.onnxruntime_inference_collection"


def native_placeholder() -> object:
    if (module := sys.modules.get(_MODULE)) is None:
        raise AttributeError("this session runs on the card, and has no native handle")

    from onnx import TensorProto, helper

    ends = [helper.make_tensor_value_info("unused", TensorProto.FLOAT, [1])]
    graph, opset = helper.make_graph([], "placeholder", ends, ends), helper.make_opsetid("", 13)
    model = helper.make_model(graph, ir_version=7, opset_imports=[opset])
    options = module.C.SessionOptions()
    options.intra_op_num_threads = 1  # So it starts no threads.
    return module.InferenceSession(model.SerializeToString(), options, [PROVIDER])._sess
