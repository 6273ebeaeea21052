"""Scaling, normalisation, imputation and selection of features."""

import math

from npu.compiler.frontend.common.algebra import norm
from npu.compiler.frontend.common.indices import checked_indices, flattened
from npu.compiler.frontend.context import Context, Strings, operator
from npu.compiler.frontend.ops.classical.attributes import as_rows, floats, integers
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dtypes import Array, DType


def _for_each_feature(b: Context, name: str, values: Array, x: Node) -> Node:
    """One value for all the features on the last axis of `x`, or one for each."""
    features = x.shape[-1] if x.rank else 1
    if len(values) != 1 and (not len(values) or dims.differ(len(values), features)):
        raise ValueError(f"{name} must have 1 or {features} values, not {len(values)}")
    return b.constant(values[0] if len(values) == 1 else values, x.dtype)


@operator("ai.onnx.ml.Scaler")
def scaler(b: Context, x: Node) -> Node:
    x = x if x.dtype.kind == "f" else b.cast(x, DType.FP32)
    if len(offset := floats(b, "offset")):
        x = b.sub(x, _for_each_feature(b, "offset", offset, x))
    if len(scale := floats(b, "scale")):
        x = b.mul(x, _for_each_feature(b, "scale", scale, x))
    return b.cast(x, DType.FP32)


@operator("ai.onnx.ml.Normalizer")
def normaliser(b: Context, x: Node) -> Node:
    """A row whose norm is zero stays as it is."""
    kind, rows = b.choice("norm", "MAX", "L1", "L2"), b.cast(as_rows(b, x), DType.FP32)
    if kind == "MAX":  # The greatest number, whatever its sign.
        size = b.reduce("max", b.apply("select", b.apply("eq", rows, rows), rows, -math.inf), [1])
    else:
        size = norm(b, rows, [1], int(kind[1]))
    return b.reshape(b.div(rows, b.apply("select", b.apply("eq", size, 0), 1, size)), x.shape)


@operator("ai.onnx.ml.Binarizer")
def binariser(b: Context, x: Node) -> Node:
    real = x if x.dtype.kind == "f" else b.cast(x, DType.FP64)
    return b.cast(b.apply("lt", b.attribute("threshold", 0.0), real), x.dtype)


@operator("ai.onnx.ml.Imputer")
def imputer(b: Context, x: Node) -> Node:
    kind, read = ("float", floats) if x.dtype.kind == "f" else ("int64", integers)
    name, missing = f"imputed_value_{kind}s", b.attribute(f"replaced_value_{kind}", 0)
    b.ignore("replaced_value_float", "replaced_value_int64")
    imputed = _for_each_feature(b, name, read(b, name), x)
    if math.isnan(missing):
        return b.apply("select", b.apply("eq", x, x), x, imputed)
    return b.apply("select", b.apply("eq", x, missing), imputed, x)


@operator("ai.onnx.ml.ArrayFeatureExtractor", strings=True)
def extract_features(b: Context, x: Node, indices: Node) -> Node | Strings:
    """A vector counts as one row."""
    if not x.rank or b.is_string(1):
        raise ValueError(f"cannot take features of {x.type} at these indices")
    listed = checked_indices(b, flattened(b, indices), x.shape[-1], from_end=False)
    picked = b.with_rank(b.call("Gather", x, listed, axis=-1), max(x.rank, 2))
    return Strings(picked) if b.is_string(0) else picked


@operator("ai.onnx.ml.FeatureVectorizer")
def join_features(b: Context, *inputs: Node) -> Node:
    """Each input is cut, or padded with zeros, to its width."""
    parts = []
    for x, width in zip(inputs, integers(b, "inputdimensions", len(inputs)).tolist(), strict=True):
        x = b.with_rank(b.cast(x, DType.FP32), max(x.rank, 2))
        x = b.reshape(x, (x.shape[0], dims.product(x.shape[1:])))
        kept = dims.minimum(x.shape[1], width)
        zero = b.constant(0, DType.FP32)
        parts.append(b.pad_axis(b.slice(x, 1, 0, kept), 1, 0, width - kept, zero))
    return b.concat(parts, 1)
