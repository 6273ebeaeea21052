"""Generators of native kernels. Each is compiled once for a form, and takes sizes at run time.

`matmul` is the GEMM, with its inner products in `dot_products` and its indirection in `offsets`.
`loop` is any VME expression, and `window` a faster case of it; both build on `expression`.
So does `masking`, which finds the keys that attention may skip. `transpose` and `gather` move data,
and `winograd` makes Winograd's transforms.
"""
