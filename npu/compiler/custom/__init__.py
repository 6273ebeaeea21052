"""Lowers custom kernels, from their stored form in `npu.compiler.ir` to phases of a program.

`validation` checks a definition once. `expansion` unrolls one call: `tiles` resolves its operands,
and `engines` makes its instructions. `hazards` and `rows` then check what it does.
"""
