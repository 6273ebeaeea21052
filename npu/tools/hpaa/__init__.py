"""`stc hpaa`, the analysis of accuracy in half precision.

`trial` runs the real FP16 program. `analysis` then replays the model one node at a time in FP32,
rounding the tensors that this program does, and `output` gives its `report`.
"""
