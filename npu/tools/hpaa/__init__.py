"""`stc hpaa`, the accuracy analyser for FP16 and INT8.

`subject` builds the real graph and its float counterpart, which for INT8 has `fake_quantisation`.
`analysis` has `trial` run the real program. `comparison` then cuts the float graph into `parts`,
one for each node, and compares the `replay` of each with and without rounding, and perhaps with
`fp16_sums`. `output` prints the `report`, and `fix` searches for nodes to keep in FP32.
"""
