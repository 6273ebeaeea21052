"""Runs a looped program without unrolling it.

Only DDR can be observed, so the host skips every copy through LLB and L1, and cuts a loop into
*jobs* that suit its own caches and threads. `grids` chooses the jobs of a launch. `expressions` and
`products` give the kernel calls of one job, in the terms of `jobs`. `table` encodes those once, and
`dispatcher` walks them.
"""
