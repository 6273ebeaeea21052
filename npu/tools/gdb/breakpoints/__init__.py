"""When to stop: before an instruction (`breakpoint`), or after what it wrote (`watchpoints`).

`nans` finds the instruction that produces a NaN, using the taint tracking in `taint`.
"""
