"""Reads the files that users give with a model: tensors, lists of nodes, and custom kernels."""
