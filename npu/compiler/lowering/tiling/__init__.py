"""Cuts each kernel into tiles that fit in an NPC's memories.

`gemm`, `vector` and `attention` turn a kernel into the `iterations` of a tile loop. `gemm_search`
chooses a GEMM's tile sizes, and `attention_blocks` writes one block of attention. `shares` divides
a kernel's rows among the NPCs, and `geometry` has the arithmetic on boxes and address ranges.
"""
