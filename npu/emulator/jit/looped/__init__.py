"""Executes a looped program without unrolling it.

Only DDR can be observed, so the host skips every copy through LLB and L1, and tiles each loop
again, into *jobs* that suit its own caches and threads. `grids` chooses the jobs of a launch.
`expressions`, `gemm`, `attention` and `paged_attention` give the native kernel calls of one job, in
the terms of `jobs`, and `panels` packs their right operands. `table` encodes the calls once, and
`dispatcher` walks them.
"""
