"""Generators of native kernels. Each is compiled once for a form, and takes sizes at run time.

`matmul` is the GEMM, cut as `blocking` says, with its inner products in `dot_products`. `offsets`
and `nonzeros` make the tables by which it finds its rows and skips their zeros. Encoded panels go
through `widening`, or for few or quantised rows to `narrow_matmul`, after `narrow_rows`.

`loop` is any VME expression, `window` a faster case of it, and `masking` finds the keys that
attention may skip; all three build on `expression`. `transpose` and `gather` move data,
`winograd` makes Winograd's transforms, and `paged_attention` attends to a KV cache in place.
"""
