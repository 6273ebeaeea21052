"""Graph partitioning: cuts a graph into subgraphs that become programs of their own.

`subgraphs` extracts them. `stages` decides where to cut at control flow, and `custom_kernels` at
custom kernels. `npu.compiler.multicluster` decides where to cut across NPC clusters.
"""
