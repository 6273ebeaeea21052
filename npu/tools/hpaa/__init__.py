"""`stc hpaa`, the analysis of accuracy in half precision.

Making every tensor an output would cut the fused groups, and so round values that the real program
keeps in registers. Instead `trial` runs that program and learns which tensors it stores as FP16.
`analysis` then replays the model one node at a time in FP32, rounding just those.
"""
