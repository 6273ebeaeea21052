"""Cuts each kernel into tiles that fit in an NPC's memories.

`gemm`, `vector` and `scatter` each turn one kind of kernel into `iterations` of a tile loop.
`gemm_search` chooses a GEMM's tile sizes. `boxes` and `intervals` are their geometry.
"""
