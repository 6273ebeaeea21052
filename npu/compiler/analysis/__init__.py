"""Analyses that passes, lowering and the runtime use. Nothing here changes a graph.

- `fusion`: which nodes fuse into one kernel.
- `sensitivity`: which tensors must not be rounded to FP16.
- `batch_axis`: whether the rows of a batch are independent.
"""
