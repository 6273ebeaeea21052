"""Decision forests, which a program with no branches evaluates one level at a time.

`forest` reads either of ONNX's encodings and validates it. `splits` rewrites every kind of test as
one comparison of integers. `traversal` finds the leaf that each row reaches in each tree, and
`aggregation` combines the weights of those leaves.
"""
