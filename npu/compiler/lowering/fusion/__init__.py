"""From a graph to kernels: one for each fusion, with the buffers that it reads and writes.

`dataflow` does the bufferisation. `kernels` and `buffers` define what it produces. For
scheduled programs, `attention` then joins the kernels of attention, whose `softmax` may be online.
"""
