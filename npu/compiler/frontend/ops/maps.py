"""ZipMap, by which a classifier gives each row's scores as a map from its labels."""

from npu.compiler.frontend.context import Context, LabelledScores, operator
from npu.compiler.frontend.vocabulary import text_of
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dtypes import DType


@operator("ai.onnx.ml.ZipMap")
def zip_map(b: Context, scores: Node) -> LabelledScores:
    numbers, strings = (b.attribute(f"classlabels_{x}", []) for x in ("int64s", "strings"))
    if bool(numbers) == bool(strings):
        raise ValueError("it needs one of classlabels_int64s and classlabels_strings")
    labels = tuple(map(text_of, strings)) if strings else tuple(map(int.__index__, numbers))
    if scores.dtype is not DType.FP32 or scores.rank not in (1, 2):
        raise ValueError(f"the scores must be FP32 of rank 1 or 2, not {scores.type}")
    if dims.differ(scores.shape[-1], len(labels)):
        raise ValueError(f"it has {len(labels)} labels for scores of {scores.type}")
    return LabelledScores(b.reshape(scores, (*(scores.shape[:-1] or [1]), len(labels))), labels)
