"""The bottom of the runtime: what a process does with its NPC clusters, whatever the model.

`devices` lists them and `clusters` leases them to launches. `arenas` holds models' DDR, and
`tensor` allocates and copies in DDR. `watchdog` stops a launch that is cancelled or on a faulty
cluster, and `clock` keeps modelled time. `threads` is the pool that runs native kernels, and
`background` has threads for anything else.
"""
