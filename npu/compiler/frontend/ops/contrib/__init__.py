"""The fused operators that ONNX Runtime's optimiser, quantisers and model builder write.

Each is decomposed into the primitives that its unfused form gives, so the compiler's own fusion
treats both forms alike. `operands` registers a converter and validates its node. `attention` and
`grouped_query` share `dot_product` and `rotary`.
"""

from npu.compiler.frontend.ops.contrib import (  # noqa: F401 (they register their operators)
    attention,
    epilogues,
    grouped_query,
    layer_norms,
    rotary,
)
