"""`quantise` turns a float model's GEMMs into INT8. `dequantise` expands leftover `Dequantize`s.

`round_weights` quantises a language model's weights alone, in `blocks`.

Narrow constants keep their codes: `narrow_weights` packs a GEMM's, and `narrow_tables` a gather's.
"""
