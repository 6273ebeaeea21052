"""Graph scheduling by tile and fuse: groups operators, slices each group, and allocates memory.

`scheduling` is the entry point. `operators` orders the kernels. `groups` searches for the best
groups, and prices them with `cost_model`. `slices` restricts a group's kernels to one slice.

`placement` then gives the buffers their places: `distribution` finds those that the NPCs could
divide among their L1, `scopes` chooses each one's memory, and `allocation` its address.
"""
