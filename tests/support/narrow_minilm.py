"""MiniLM in the narrow forms that are published for transformers.js, and in INT4 QDQ form.

ONNX Runtime's tools make each on first use, with their publisher's settings.
"""

import onnx

from tests.support import published
from tests.support.exports import exported

FORMS = "fp16", "q4", "q4f16", "bnb4", "int4_qdq", "q4_int8_rows"


def _plain():
    return onnx.load(published.minilm_path())


def _in_opset_21():
    """The first with INT4. The quantiser would raise the number without converting the nodes."""
    return onnx.version_converter.convert_version(_plain(), 21)


def _in_fp16(model):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(convert_float_to_float16(model, keep_io_types=True))
    converted.topological_sort()
    return converted.model


def _in_4_bits(model, **settings):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, **settings)
    quantiser.process()
    return quantiser.model.model


def minilm_fp16():
    return _in_fp16(_plain()).SerializeToString()


def minilm_q4():
    return _in_4_bits(_plain()).SerializeToString()


def minilm_q4f16():
    return _in_fp16(_in_4_bits(_plain())).SerializeToString()


def minilm_q4_int8_rows():
    """As onnxruntime-genai's builder quantises for a CPU: embeddings too, and INT8 activations."""
    settings = {"accuracy_level": 4, "op_types_to_quantize": ("MatMul", "Gather")}
    return _in_4_bits(_in_opset_21(), **settings).SerializeToString()


def minilm_int4_qdq():
    from onnxruntime.quantization import QuantFormat

    return _in_4_bits(_in_opset_21(), quant_format=QuantFormat.QDQ).SerializeToString()


def minilm_bnb4():
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantiser = MatMulBnb4Quantizer(_plain(), MatMulBnb4Quantizer.NF4, block_size=64)
    quantiser.process()
    return quantiser.model.model.SerializeToString()


def path_of(form):
    return exported(f"minilm_{form}", __name__)
