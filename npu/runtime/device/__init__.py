"""The bottom of the runtime: what a process does with its NPC clusters, whatever the model.

`devices` lists them and `clusters` leases them to launches. `tensor` allocates and copies in DDR,
`watchdog` stops a launch on a faulty cluster, and `clock` keeps modelled time. `threads` is the
pool that runs native kernels, and `background` has threads for anything else.
"""
