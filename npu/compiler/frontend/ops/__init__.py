"""The converters of ONNX operators, one file a family. Importing a file registers its operators.

`npu.compiler.frontend` says how to add an operator. A new file must be listed here.
"""

from npu.compiler.frontend.ops import (  # noqa: F401
    activations,
    control_flow,
    convolution,
    elementwise,
    gguf,
    indexing,
    linear_algebra,
    normalisation,
    pooling,
    quantisation,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signal,
    slicing,
    text,
)
