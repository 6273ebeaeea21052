"""Classical machine learning: the operators of `ai.onnx.ml`, which scikit-learn exports use.

The converters are in `preprocessing`, `encoders`, `linear_models`, `support_vector_machines` and
`tree_ensembles`. They share `attributes`, `keys` (exact comparison and search) and `scores`
(post-transforms and labels). The files of `trees/` read, lay out and traverse a forest.

Where ONNX's specification is silent, as it is on binary classifiers, they follow ONNX Runtime.
"""

from npu.compiler.frontend.ops.classical import (  # noqa: F401 (importing them fills OPERATORS)
    encoders,
    linear_models,
    preprocessing,
    support_vector_machines,
    tree_ensembles,
)
