"""ONNX operators, each written in terms of the primitives."""
