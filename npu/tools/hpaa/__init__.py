"""`stc hpaa`, the half-precision accuracy analyser.

`trial` runs the real FP16 program. `analysis` then cuts the model into `parts`, one for each node,
and compares the `replay` of each with and without FP16 rounding. `output` prints the `report`, and
`fix` searches for nodes to keep in FP32.
"""
