"""Building blocks that operators of several families share. Nothing here is an ONNX operator."""
