"""Instruction selection: the native kernels, and their arguments, for each instruction.

`call` defines a call, and `scratch` allocates its temporaries. `gemm` and `winograd` make the calls
for the MME's instructions, from the parts in `rows` and `products`, and `vector` those for all
others. `masking` makes the call by which fused attention skips keys.
"""
