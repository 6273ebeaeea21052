"""Graph rewrites that need the lengths of axes, or bounds on them.

`specialise` substitutes the lengths. `scans`, `sorts` and `transforms` decompose the primitives
that no instruction computes, and `reductions` factors those too long for L1.
"""
