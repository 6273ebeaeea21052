"""The Open Inference Protocol on HTTP: its routes, its bodies and its JSON tensors."""
