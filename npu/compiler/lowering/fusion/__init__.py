"""From a graph to kernels: one for each fusion, with the buffers that it reads and writes.

`dataflow` does the bufferisation. `kernels` and `buffers` define what it produces.
"""
