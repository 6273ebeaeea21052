"""Lowers a graph to a program for one NPC cluster. There are two entry points.

`scheduled` makes an unrolled program for fixed shapes, in these stages:

    expansion   fixes the shapes, and rewrites scans, sorts and Fourier transforms as simpler nodes
    fusion      fuses nodes into kernels, and gives their tensors buffers
    grouping    tile and fuse: groups kernels, slices each group, and places tensors
    tiling      cuts each kernel into tiles that fit in an NPC's L1 and IM
    phasing     software pipelining, DMA staging, prefetch and barriers

`linking` joins such programs with custom kernels. `looped` shares expansion and fusion, and makes
one program for all lengths. `budget` and `host_costs` hold the parameters of a schedule.
"""
