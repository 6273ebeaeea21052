"""Cuts each kernel into tiles that fit in an NPC's memories.

`gemm` and `vector` turn a kernel into the `iterations` of a tile loop. `gemm_search` chooses a
GEMM's tile sizes, and `geometry` has the arithmetic on boxes and address ranges.
"""
