"""ONNX's operators, one file a family, each written in terms of the primitives."""
