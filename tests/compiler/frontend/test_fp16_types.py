"""An output that declares no type is FP16 wherever ONNX's own inference says so."""

import onnx
import pytest

from npu.compiler.frontend.importer import import_model
from npu.isa.dtypes import DType

BODIES = [
    "y = Add (h, h)",
    "y = Relu (x)",
    "y = Cast <to = 10> (x)",
    "y = Cast <to = 1> (h)",
    "y = CastLike (h, x)",
    "y = CastLike (x, h)",
    "y = Pow (x, h)",
    "y = Where (c, h, h)",
    "y = Greater (h, h)",
    "a, y = Split <num_outputs = 2> (h)",
    "a, y = LayerNormalization (h, h)",
    "y = RandomNormalLike (h)",
    "y = Constant <value = float16[1] {15360}> ()",
    "s = SequenceConstruct (h) y = ConcatFromSequence <axis = 0> (s)",
    "a, y = local.Swap (h, x)",
    "y, a = local.Swap (h, x)",
    "y = If (c) <then_branch = t () => (p) { p = Neg (h) }, "
    "else_branch = e () => (q) { q = Abs (h) }>",
    'a, y = Loop ("", c, x, h) <body = b (i, g, p, q) => (k, r, s) '
    "{ k = Not (g) r = Neg (p) s = Neg (q) }>",
    "a, y = Scan (x, h) <num_scan_inputs = 1, body = b (p, q) => (r, s) "
    "{ r = Neg (p) s = Neg (q) }>",
]


@pytest.mark.parametrize("body", BODIES)
def test_an_undeclared_output_has_the_type_that_onnx_infers(body):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 20, "local" : 1]>
        g (float[2] x, float16[2] h, bool c) => (y) {{ {body} }}
        <domain: "local", opset_import: ["" : 20]>
        Swap (p, q) => (r, s) {{ r = Neg (q) s = Neg (p) }}
    """)
    (inferred,) = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.output
    expected = onnx.helper.tensor_dtype_to_np_dtype(inferred.type.tensor_type.elem_type)
    assert import_model(model).graph.outputs["y"].dtype.numpy == expected


@pytest.mark.parametrize(
    "other_arm", ["() => () {}", "() => (float[1, 2] q) { q = Flatten <axis = 0> (x) }"]
)
def test_an_arm_that_is_rejected_does_not_decide_the_type_of_an_output(other_arm):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 20]>
        g (float[2] x, float16[2] h, bool c) => (y) {{
            y = If (c) <then_branch = t () => (p) {{ p = Neg (h) }}, else_branch = e {other_arm}>
        }}
    """)
    assert import_model(model).graph.outputs["y"].dtype is DType.FP16
