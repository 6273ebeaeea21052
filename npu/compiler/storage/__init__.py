"""Serialisation of a graph into the sections of a .stcm file (see `npu.isa.storage.stcm`).

`graph_format` and `kernel_format` encode and decode the graph and its custom kernels. A decoded
graph is upgraded by `migration` if its format is older, and then verified by `checks`.
`decoder_format` stores what a language model has besides its graph.
"""
