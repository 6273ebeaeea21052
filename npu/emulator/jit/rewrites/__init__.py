"""Optimisations of a verified program that leave DDR, and so every result, as it would be.

`copy_propagation` makes readers use the source of a copy, and `copy_coalescing` makes writers use
its target. `gemm_merging` rejoins GEMMs for Winograd's method. All three ask `aliasing`.
"""
