"""The likeliest remedy for each unsupported operator, for its error and for the manual."""

from collections.abc import Collection
from fnmatch import fnmatchcase

# Patterns of operators' names, and their remedy. The first that matches counts.
REMEDIES: tuple[tuple[tuple[str, ...], str], ...] = (
    (
        ("ImageDecoder",),
        "decode the image before the model, and export it with pixels as its input",
    ),
    (
        ("Multinomial", "com.microsoft.Sampling", "com.microsoft.*Search"),
        "export the network without its sampling or search, and choose from its logits",
    ),
    (
        ("Optional",),
        "export the model with plain tensors in place of optional values",
    ),
    (
        (
            *("RegexFullMatch", "String*", "com.microsoft.Tokenizer", "com.microsoft.MurmurHash3"),
            "ai.onnx.contrib.*",
        ),
        "tokenise or preprocess the input before the model, and export the rest of it",
    ),
    (
        ("ai.onnx.ml.DictVectorizer", "ai.onnx.ml.CastMap"),
        "turn the maps into a tensor before the model, and export the rest of the pipeline",
    ),
    (
        (
            *("com.microsoft.nchwc.*", "com.ms.internal.nhwc.*", "com.microsoft.Nhwc*"),
            *("com.microsoft.QLinearConv", "Memcpy*"),
        ),
        "ONNX Runtime optimised this file for one machine: use the original, or save it again at "
        "the level ORT_ENABLE_EXTENDED or lower",
    ),
    (
        ("com.microsoft.EPContext", "com.microsoft.Snpe", "*_TRT", "trt.plugins.*"),
        "this file was compiled for another accelerator: use the ONNX file that it was made from",
    ),
    (
        ("com.microsoft.*",),
        "use the model as it was exported, before ONNX Runtime's tools fused it, or build it for "
        "the CPU",
    ),
    (
        ("ATen", "org.pytorch.*"),
        "export the model with `torch.onnx.export(dynamo=True)`, and without the ATen fallback",
    ),
    (
        ("ai.onnx.training.*", "ai.onnx.preview.training.*"),
        "export the model for inference",
    ),
)


def remedy_for(kind: str, custom: Collection[str] = ()) -> str:
    """`kind` is as `catalogue.operator_name` gives it. Those in `custom` have custom kernels."""
    for patterns, remedy in REMEDIES:
        if any(fnmatchcase(kind, pattern) for pattern in patterns):
            return remedy
    if "." not in kind:
        return "export the model again with a current exporter, or a newer opset"
    if custom:
        return f"the kernels given are for {', '.join(custom)}"
    return "a custom one needs `stc compile --kernels FILE.py`"
