"""Graph scheduling by tile and fuse: groups operators, slices each group, and allocates memory.

`scheduling` is the entry point. `operators` orders the kernels. `groups` searches for the best
groups, and prices them with `candidates` and `cost_model`. `slices` restricts a group's kernels to
one slice, and `placement` gives the buffers their addresses.
"""
